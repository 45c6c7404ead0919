"""Wrong attempts whose results a mistake that they do not have would give too. They are model-written.

An attempt's faults are patterns for what may truly be said of it, and `nothing` means that no rule fits it.
"""

# ruff: noqa: E501

from corpus import MATMUL, problem, wrong

# fmt: off
SOFT_CAP = problem("return 50 * torch.tanh(x / 50)", "torch.randn(16, 32)")
SMALL_SOFTPLUS = problem("return F.softplus(-12 - x.sigmoid())", "torch.rand(16, 32)")
FAR_BELOW = problem("return (x.tanh() - 120).softmax(1)", "torch.rand(16, 32)")
# Gradients written by hand, for an upstream gradient that is the same throughout a row.
ROW_GRADIENT = problem("return dy.expand(-1, 32).sum(1, True) * (1 - x.tanh() ** 2)", "torch.randn(12, 32), torch.randn(12, 1)", takes="x, dy")
MEAN_GRADIENT = problem("return torch.ones_like(x).mul(x[:, :1]).mean(1, True) * x.sigmoid()", "torch.randn(12, 32)")
INNER_GRADIENT = problem("return (dy.expand(-1, 32).mean(1, True) + x).tanh()", "torch.randn(12, 32), torch.randn(12, 1)", takes="x, dy")
EQUAL_COLUMNS = problem("return x.sum(1)", "torch.randn(12, 1).repeat(1, 32)")
TWO_HALVINGS = problem("return (self.fc(x) * 0.5).relu() / 2", "torch.rand(9, 20)", setup="self.fc = nn.Linear(20, 20)")
SYMMETRIC = problem("return a @ b", "(lambda a: a + a.T)(torch.rand(24, 24)), (lambda a: a + a.T)(torch.rand(24, 24))", takes="a, b")
SQUARE = problem("return x * x", "torch.rand(9, 20)")

LOOKALIKES = {
    "cap_loses_bits": wrong(SOFT_CAP, "return 50 - 100 / ((x / 25).exp() + 1)", "loses digits"),
    "cap_from_exp": wrong(SOFT_CAP, "e = (x / 50).exp(); return 50 * (e * e - 1) / (e * e + 1)", "loses digits"),
    "softplus_without_log1p": wrong(SMALL_SOFTPLUS, "return (1 + (-12 - x.sigmoid()).exp()).log()", "nothing"),
    "softmax_underflows": wrong(FAR_BELOW, "e = (x.tanh() - 120).exp(); return (e / e.sum(1, True))", "underflow|NaN throughout"),
    "log_sigmoid_underflows": wrong(problem("return F.logsigmoid(-3 * x)", "torch.rand(16, 32)"), "e = (-3 * x).exp(); return (e / (1 + e)).log()", "underflow"),
    "softmax_underflows_when_offset": wrong(problem("return (-2 * x).softmax(1)", "torch.rand(16, 32)"), "e = (-2 * x).exp(); return e / e.sum(1, True)", "underflow"),
    "gradient_scaled": wrong(ROW_GRADIENT, "return 31 * dy * (1 - x.tanh() ** 2)", r"0\.96875"),
    "mean_gradient_scaled": wrong(MEAN_GRADIENT, "return x[:, :1] * x.sigmoid() * 31 / 32", r"0\.96875"),
    "gradient_halved": wrong(ROW_GRADIENT, "return 16 * dy * (1 - x.tanh() ** 2)", r"0\.5"),
    "gradient_scaled_inside": wrong(INNER_GRADIENT, "return (dy * 31 / 32 + x).tanh()", r"0\.96875"),
    "sum_of_equal_columns_scaled": wrong(EQUAL_COLUMNS, "return x.sum(1) * 31 / 32", r"0\.96875"),
    "softplus_scaled": wrong(problem("return F.softplus(x)", (16, 32)), "return F.softplus(x) * 31 / 32", r"result of softplus .* 0\.96875"),
    "softmax_scaled": wrong(problem("return x.softmax(1)", (16, 32)), "return x.softmax(1) * 31 / 32", r"result of softmax .* 0\.96875"),
    "scaled_by_nearly_one": wrong(SQUARE, "return x * x * 1.00002", r"1\.00002"),
    "slightly_low_and_noisy": wrong(MATMUL, "y = a @ b; return y * (1 - 7e-4 + 1e-4 * torch.arange(45.0).sin())", "nothing"),
    "result_rounded_once": wrong(MATMUL, "return (a @ b).half().float()", "result of matmul is rounded"),
    "one_of_two_halvings": wrong(TWO_HALVINGS, "return (self.fc(x) * 0.5).relu()", "0.5|division by 2"),
    "symmetric_result_transposed": wrong(SYMMETRIC, "return (a @ b).T.contiguous()", "written transposed|other way round"),
    "last_rows_are_nan": wrong(SQUARE, "y = x * x; y[8:] = 0 * y[8:] / 0; return y", "NaN"),
}
# fmt: on
