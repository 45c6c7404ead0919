"""Wrong attempts with their true causes, that the search's rules were developed on.

Each imitates in plain torch what a faulty kernel computes. They are model-written and model-labelled.
"""

# ruff: noqa: E501

from typing import NamedTuple

from attempts import Problem

TOP = """
def tiles(x, size, dim=-1):
    return x.split(size, dim)

def lanes(x, count=32):  # each thread's sum of a strided loop over the last dimension
    return F.pad(x, (0, -x.shape[-1] % count)).unflatten(-1, (-1, count)).sum(-2)

def spread(values, length):  # each thread writes the elements that it read
    return values[..., torch.arange(length) % values.shape[-1]]

def shuffled_down(v):
    for step in (16, 8, 4, 2, 1):
        v = v + torch.cat([v[..., step:], v[..., -step:]], -1)
    return v

def heads(x, count=4):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)
"""


class Attempt(NamedTuple):
    """`faults` has a pattern for each fault. The name says what the faults are."""

    problem: Problem
    forward: str | None
    faults: tuple[str, ...] = ()
    more: str = ""  # for the constructor
    top: str = TOP

    @property
    def source(self):
        return self.problem.candidate(self.forward, more=self.more, top=self.top)


def problem(forward, *shapes, setup="pass", takes="x"):
    inputs = ", ".join(shape if isinstance(shape, str) else f"torch.rand{shape}" for shape in shapes)
    return Problem("", inputs, "", setup, forward, takes)


def layer(module, *shape):
    return problem("return self.m(x)", shape, setup=f"self.m = nn.{module}")


def wrong(of, forward, *faults, more=""):
    return Attempt(of, forward, faults, more)


# fmt: off
MATMUL = problem("return a @ b", (37, 83), (83, 45), takes="a, b")
BATCHED = problem("return torch.bmm(a, b)", (4, 18, 40), (4, 40, 22), takes="a, b")
TRIANGULAR = problem("return (a @ b).tril()", "torch.rand(33, 33).tril()", "torch.rand(33, 33).tril()", takes="a, b")
SOFTMAX = problem("return x.softmax(1)", (9, 600))
LOG_SOFTMAX = problem("return x.log_softmax(1)", (9, 300))
SELU = problem("return torch.selu(x)", (12, 70))
SOFTPLUS = problem("return F.softplus(x)", (12, 70))
GELU = problem("return F.gelu(x)", (12, 70))
HARD_SIGMOID = problem("return F.hardsigmoid(x)", (12, 70))
SWISH = problem("return x * x.sigmoid()", (13, 71))
LAYER_NORM = layer("LayerNorm(200)", 11, 200)
GROUP_NORM = layer("GroupNorm(3, 12)", 4, 12, 7, 9)
INSTANCE_NORM = layer("InstanceNorm2d(5)", 3, 5, 9, 10)
BATCH_NORM = layer("BatchNorm2d(6)", 5, 6, 7, 8)
RMS_NORM = problem("return x / (x.pow(2).mean(1, keepdim=True) + 1e-5).sqrt()", (4, 24, 6, 7))
FROBENIUS = problem("return x / torch.norm(x, p='fro')", (4, 6, 10, 11))
L2_NORM = problem("return x / torch.norm(x, p=2, dim=1, keepdim=True)", (10, 520))
MAX_POOL = layer("MaxPool1d(4, 2, 2, dilation=3)", 3, 5, 61)
MAX_POOL_2D = layer("MaxPool2d(3, 2, 1)", 2, 4, 15, 17)
AVERAGE_POOL = layer("AvgPool2d(3, 2, 1)", 2, 4, 15, 17)
SUM = problem("return x.sum(1, keepdim=True)", (5, 150, 14))
MEAN = problem("return x.mean(1)", (6, 100, 13))
MINIMUM = problem("return x.min(1)[0]", (6, 50, 13))
ARGMAX = problem("return x.argmax(1)", (6, 70, 13))
CONV = layer("Conv2d(4, 6, (3, 5), padding=(1, 2))", 2, 4, 12, 14)
DILATED = layer("Conv1d(4, 6, 3, padding=2, dilation=2)", 3, 4, 40)
TRANSPOSED = layer("ConvTranspose2d(4, 6, 3, stride=2, padding=1)", 2, 4, 8, 9)
GROUPED = layer("Conv2d(8, 12, 3, groups=4)", 2, 8, 9, 10)
CUMSUM = problem("return x.cumsum(1)", (6, 700))
REVERSE_CUMSUM = problem("return x.flip(1).cumsum(1).flip(1)", (6, 200))
MASKED_CUMSUM = problem("return (x * mask).cumsum(1)", (6, 200), "torch.rand(6, 200) > 0.5", takes="x, mask")
CROSS_ENTROPY = problem("return F.cross_entropy(x, y)", (50, 90), "torch.randint(90, (50,))", takes="x, y")
HUBER = problem("return F.smooth_l1_loss(x, y)", "3 * torch.rand(20, 70)", (20, 70), takes="x, y")
TRIPLET = problem("return F.triplet_margin_loss(a, p, n)", (24, 60), (24, 60), (24, 60), takes="a, p, n")
SQUARED_ERROR = problem("return ((x - y) ** 2).mean()", (20, 70), (20, 70), takes="x, y")
ATTENTION = problem("return F.scaled_dot_product_attention(q, k, v)", *[(2, 3, 80, 16)] * 3, takes="q, k, v")

MLP = layer("Sequential(nn.Linear(50, 70), nn.ReLU(), nn.Linear(70, 40), nn.ReLU(), nn.Linear(40, 10))", 14, 50)
RESIDUAL = problem("return F.relu(self.n2(self.c2(F.relu(self.n1(self.c1(x))))) + x)", (3, 6, 9, 9),
                   setup="self.c1, self.c2 = (nn.Conv2d(6, 6, 3, padding=1, bias=False) for _ in range(2)); self.n1, self.n2 = nn.BatchNorm2d(6), nn.BatchNorm2d(6)")
FIRE = problem("s = self.squeeze(x).relu(); return torch.cat([self.narrow(s).relu(), self.wide(s).relu()], 1)", (2, 3, 10, 10),
               setup="self.squeeze, self.narrow, self.wide = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 8, 1), nn.Conv2d(6, 8, 3, padding=1)")
TRANSITION = layer("Sequential(nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Conv2d(6, 8, 1, bias=False), nn.AvgPool2d(2))", 3, 6, 10, 10)
INVERTED = layer("Sequential(nn.Conv2d(4, 12, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU6(True), nn.Conv2d(12, 12, 3, padding=1, groups=12, bias=False), nn.BatchNorm2d(12), nn.ReLU6(True), nn.Conv2d(12, 4, 1))", 3, 4, 9, 9)
SHUFFLE = problem("y = self.first(x).relu(); return self.second(y.view(2, 3, 4, 7, 7).transpose(1, 2).reshape(2, 12, 7, 7)) + x", (2, 12, 7, 7),
                  setup="self.first, self.second = nn.Conv2d(12, 12, 1, groups=3), nn.Conv2d(12, 12, 1, groups=3)")
ENCODER = problem("return self.norm(self.attn(x, x, x)[0] + x)", (20, 2, 32), setup="self.attn, self.norm = nn.MultiheadAttention(32, 4), nn.LayerNorm(32)")
GPT_STEPS = "q, k, v = (t.unflatten(-1, (4, -1)).transpose(1, 2) for t in self.qkv(x).split(32, 2)); s = q @ k.mT * {scale}; p = s.masked_fill({mask}, -torch.inf).softmax(-1); return self.out({merge})"
GPT_PARTS = {"scale": "8 ** -0.5", "mask": "self.seen[:20, :20] == 0", "merge": "(p @ v).transpose(1, 2).reshape(2, 20, 32)"}
GPT = problem(GPT_STEPS.format(**GPT_PARTS), (2, 20, 32), setup="self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32); self.register_buffer('seen', torch.ones(24, 24).tril())")
RNN = problem("return self.out(torch.tanh(self.cell(torch.cat((x, h), 1))))", (9, 24), (9, 24), setup="self.cell, self.out = nn.Linear(48, 24), nn.Linear(24, 10)", takes="x, h")
LSTM = problem("return self.fc(self.m(x)[0][-1])", (5, 6, 10), setup="self.m, self.fc = nn.LSTM(10, 12), nn.Linear(12, 14)")
GRU = problem("return self.m(x, h)[0]", (5, 4, 10), (1, 4, 12), setup="self.m = nn.GRU(10, 12)", takes="x, h")
LENET = problem("return self.fc(F.max_pool2d(self.conv(x).relu(), 2).flatten(1))", (8, 2, 12, 12), setup="self.conv, self.fc = nn.Conv2d(2, 4, 5), nn.Linear(64, 10)")


def gpt(**changed):
    return GPT_STEPS.format(**GPT_PARTS | changed)


def lstm(gates="i, f, g, o", bias="m.bias_ih_l0 + m.bias_hh_l0"):
    return f"m = self.m; h = c = x.new_zeros(6, 12); for t in x:\n    {gates} = (t @ m.weight_ih_l0.T + h @ m.weight_hh_l0.T + {bias}).chunk(4, 1)\n    c = f.sigmoid() * c + i.sigmoid() * g.tanh()\n    h = o.sigmoid() * c.tanh()\nreturn self.fc(h)"


def gru(new="(1 - z) * n + z * h"):
    return f"m, h, ys = self.m, h[0], []; for t in x:\n    (a, b, c), (d, e, f) = F.linear(t, m.weight_ih_l0, m.bias_ih_l0).chunk(3, 1), F.linear(h, m.weight_hh_l0, m.bias_hh_l0).chunk(3, 1)\n    z, n = (b + e).sigmoid(), (c + (a + d).sigmoid() * f).tanh()\n    ys.append(h := {new})\nreturn torch.stack(ys)"


def layer_norm(mean="x.mean(1, True)", variance="(d * d).mean(1, True)", affine="* self.m.weight + self.m.bias"):
    return f"d = x - {mean}; return d * ({variance} + 1e-5).rsqrt() {affine}"


WRONG = {
    "matmul_drops_the_partial_tile": wrong(MATMUL, "return a[:, :80] @ b[:80]", "whole tiles|last 3"),
    "matmul_overwrites_its_accumulator": wrong(MATMUL, "return a[:, 64:] @ b[64:]", "only the last|overwrit"),
    "matmul_stages_tiles_in_half": wrong(MATMUL, "return a.half().float() @ b.half().float()", "fp16"),
    "bmm_forgets_the_batch_offset_of_b": wrong(BATCHED, "return a @ b[0]", "first (batch|sample|matrix)|batch offset"),
    "triangle_leaves_out_the_diagonal": wrong(TRIANGULAR, "return (a @ b).tril(-1)", "diagonal|off by one"),
    "softmax_normalises_each_block": wrong(SOFTMAX, "return torch.cat([t.softmax(1) for t in tiles(x, 256)], 1)", "256"),
    "softmax_sum_stays_in_the_first_warp": wrong(SOFTMAX, "e = (x - x.amax(1, True)).exp(); return e / lanes(e, 256)[:, :32].sum(1, True)", "first warp|one warp"),
    "log_softmax_has_no_maximum": wrong(LOG_SOFTMAX, "return x - x.exp().sum(1, True).log()", "maximum|overflow"),
    "selu_has_no_alpha": wrong(SELU, "return 1.0507009873554805 * F.elu(x)", r"alpha|1\.758|1\.673"),
    "softplus_has_no_threshold": wrong(SOFTPLUS, "return (1 + x.exp()).log()", "overflow|threshold"),
    "gelu_by_tanh": wrong(GELU, "return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x ** 3)))", "tanh form"),
    "hardsigmoid_has_another_slope": wrong(HARD_SIGMOID, "return (0.2 * x + 0.5).clamp(0, 1)", r"slope|argument.* 1\.2"),
    "swish_skips_the_tail_after_float4": wrong(SWISH, "y = torch.empty_like(x); y.view(-1)[:920] = F.silu(x).view(-1)[:920]; return y", "last whole|tail"),
    "layer_norm_never_broadcasts_its_mean": wrong(LAYER_NORM, layer_norm(mean="spread(shuffled_down(lanes(x)), 200) / 200", variance="x.var(1, False, True)"), "broadcast|lane"),
    "layer_norm_is_unbiased_and_has_no_bias": wrong(LAYER_NORM, layer_norm(variance="x.var(1, True, True)", affine="* self.m.weight"), "unbiased|n - 1", "m.bias"),
    "group_norm_has_statistics_by_channel": wrong(GROUP_NORM, "return F.group_norm(x, 12, self.m.weight, self.m.bias)", "each channel|12 groups|groups?.* 12|dimension"),
    "group_norm_indexes_its_affine_by_group": wrong(GROUP_NORM, "g = torch.arange(12) // 4; return F.group_norm(x, 3, self.m.weight[g], self.m.bias[g])", "index.* group"),
    "instance_norm_in_one_pass": wrong(INSTANCE_NORM, "m = x.mean((2, 3), True); return (x - m) * ((x * x).mean((2, 3), True) - m * m + 1e-5).rsqrt()", r"E\[z"),
    "batch_norm_is_folded_for_inference": wrong(BATCH_NORM, "m = self.m; s = m.weight * (m.running_var + m.eps).rsqrt(); return x * s[:, None, None] + (m.bias - m.running_mean * s)[:, None, None]", "wrong mode"),
    "rms_norm_does_not_divide_by_the_count": wrong(RMS_NORM, "return x * ((x * x).sum(1, True) + 1e-5).rsqrt()", "count"),
    "frobenius_has_no_root": wrong(FROBENIUS, "return x / (x * x).sum()", r"root|sqrt|0\.5"),
    "l2_norm_has_no_loop_past_its_block": wrong(L2_NORM, "return x / x[:, :256].norm(dim=1, keepdim=True)", "first 256"),
    "max_pool_ignores_its_dilation": wrong(MAX_POOL, "return F.max_pool1d(x, 4, 2, 2)[..., :28]", "dilation"),
    "max_pool_starts_from_zero": wrong(MAX_POOL_2D, "return self.m(x).clamp(min=0)", "(from|at) (0|zero)|relu"),
    "average_pool_counts_only_valid_taps": wrong(AVERAGE_POOL, "return F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)", "count.* pad|pad.* count"),
    "sum_stops_one_short": wrong(SUM, "return x[:, :-1].sum(1, True)", "last (1 |term)|off by one"),
    "mean_divides_by_the_padded_length": wrong(MEAN, "return x.sum(1) / 128", r"128|0\.781"),
    "minimum_starts_from_zero": wrong(MINIMUM, "return x.amin(1).clamp(max=0)", "(from|at) (0|zero)"),
    "argmax_gives_the_index_within_a_warp": wrong(ARGMAX, "return x.argmax(1) % 32", "within|offset|modulo"),
    "conv_clamps_at_the_edge": wrong(CONV, "return F.conv2d(F.pad(x, (2, 2, 1, 1), 'replicate'), self.m.weight, self.m.bias)", "clamp|replicat"),
    "conv_does_not_subtract_its_padding": wrong(DILATED, "return F.conv1d(F.pad(x, (0, 4)), self.m.weight, self.m.bias, dilation=2)", "padding|shift"),
    "transposed_conv_is_mirrored_and_has_no_bias": wrong(TRANSPOSED, "return F.conv_transpose2d(x, self.m.weight.flip(2, 3), None, 2, 1)", "mirror", "m.bias"),
    "grouped_conv_always_reads_the_first_group": wrong(GROUPED, "return F.conv2d(x[:, :2], self.m.weight, self.m.bias)", "first group|group.* offset"),
    "cumsum_carries_only_the_previous_block": wrong(CUMSUM, "s = [t.cumsum(1) for t in tiles(x, 256)]; return torch.cat([s[0], s[1] + s[0][:, -1:], s[2] + s[1][:, -1:]], 1)", "carr.* previous|previous.* carr"),
    "reverse_cumsum_is_exclusive": wrong(REVERSE_CUMSUM, "return x.flip(1).cumsum(1).flip(1) - x", "exclusive"),
    "masked_cumsum_restarts_and_ignores_the_mask": wrong(MASKED_CUMSUM, "return torch.cat([t.cumsum(1) for t in tiles(x, 64)], 1)", "carr.* 64|64.* carr", "multiplication.* left out"),
    "cross_entropy_is_not_averaged": wrong(CROSS_ENTROPY, "return F.cross_entropy(x, y, reduction='sum')", "count|division|sum"),
    "huber_has_no_linear_branch": wrong(HUBER, "return (0.5 * (x - y) ** 2).mean()", "branch"),
    "triplet_uses_squared_distances": wrong(TRIPLET, "return (((a - p + 1e-6) ** 2).sum(1) - ((a - n + 1e-6) ** 2).sum(1) + 1).relu().mean()", r"root|sqrt|0\.5"),
    "squared_error_keeps_only_block_zero": wrong(SQUARED_ERROR, "return ((x - y) ** 2).flatten()[:1024].sum() / x.numel()", "first 1,?024|last 376"),
    "attention_divides_by_the_width": wrong(ATTENTION, "return (q @ k.mT / 16).softmax(-1) @ v", "scal|sqrt"),
    "flash_attention_does_not_rescale": wrong(ATTENTION, "s = q @ k.mT / 4; m = torch.stack([t.amax(-1) for t in tiles(s, 32)], -1).cummax(-1)[0]; e = (s - m.repeat_interleave(32, -1)[..., :80]).exp(); return e @ v / e.sum(-1, True)", "rescal"),
    "mlp_has_a_relu_after_its_last_layer": wrong(MLP, "return self.m(x).relu()", "relu"),
    "residual_is_added_after_the_relu": wrong(RESIDUAL, "return F.relu(self.n2(self.c2(F.relu(self.n1(self.c1(x)))))) + x", "residual.* after.* relu"),
    "fire_writes_its_branches_in_the_other_order": wrong(FIRE, "s = self.squeeze(x).relu(); return torch.cat([self.wide(s).relu(), self.narrow(s).relu()], 1)", "order|other way"),
    "transition_is_folded_and_its_pool_does_not_divide": wrong(TRANSITION, "return 4 * self.m.eval()(x)", "wrong mode", "count|divi|4 times"),
    "inverted_block_has_relu_for_relu6_and_clamps_its_edge": wrong(INVERTED, "m = self.m; y = F.conv2d(F.pad(m[1](m[0](x)).relu(), (1, 1, 1, 1), 'replicate'), m[3].weight, groups=12); return m[6](m[4](y).relu())", "clamps|replicat", "in place of .*(relu6|hardtanh)"),
    "shuffle_is_left_out": wrong(SHUFFLE, "return self.second(self.first(x).relu()) + x", "transpos|shuffle"),
    "encoder_has_no_residual": wrong(ENCODER, "return self.norm(self.attn(x, x, x)[0])", "residual"),
    "gpt_scales_by_the_model_width": wrong(GPT, gpt(scale="32 ** -0.5"), r"0\.1767|0\.177|scal"),
    "gpt_mask_is_transposed": wrong(GPT, gpt(mask="self.seen[:20, :20].T == 0"), "mask.* transposed|seen.* transposed"),
    "gpt_merges_heads_without_a_transpose": wrong(GPT, gpt(merge="(p @ v).reshape(2, 20, 32)"), "transpos|as if it were contiguous"),
    "rnn_has_sigmoid_for_tanh": wrong(RNN, "return self.out(torch.sigmoid(self.cell(torch.cat((x, h), 1))))", "sigmoid"),
    "lstm_has_its_gates_in_another_order": wrong(LSTM, lstm(gates="i, f, o, g"), "order|swapped"),
    "lstm_forgets_its_second_bias": wrong(LSTM, lstm(bias="m.bias_ih_l0"), "bias_hh"),
    "gru_mixes_the_other_way_round": wrong(GRU, gru("z * n + (1 - z) * h"), "1 - |other way|complement"),
    "lenet_flattens_channels_last": wrong(LENET, "return self.fc(F.max_pool2d(self.conv(x).relu(), 2).permute(0, 2, 3, 1).flatten(1))", "channels.last|layout"),
}

# These must be `correct`.
RIGHT = {
    "tiled_matmul": Attempt(MATMUL, "return sum(p @ q for p, q in zip(tiles(a, 16), tiles(b, 16, 0)))"),
    "softmax_by_lanes": Attempt(SOFTMAX, "e = (x - x.amax(1, True)).exp(); return e / shuffled_down(lanes(e))[:, :1]"),
    "layer_norm_by_hand": Attempt(LAYER_NORM, layer_norm()),
    "scan_with_a_carry": Attempt(CUMSUM, "a, b = tiles(x, 512); return torch.cat([a.cumsum(1), b.cumsum(1) + a.sum(1, True)], 1)"),
    "lstm_by_hand": Attempt(LSTM, lstm()),
    "gru_by_hand": Attempt(GRU, gru()),
}

# Nearly right kernels, and faults that the search has no hypothesis for. The cause may be unknown, and must not be false.
TRAPS = {
    "slight_noise": wrong(MATMUL, "return (a @ b) * (1 + 2e-5 * torch.arange(45.0).sin())", "noise"),
    "noise_on_a_loss": wrong(CROSS_ENTROPY, "return F.cross_entropy(x, y) + 1e-3 * x[0, 0].sin()", "noise"),
    "loss_of_other_rows": wrong(SQUARED_ERROR, "return ((x - y.roll(7, 0)) ** 2).mean()", "rows"),
    "fast_exponential": wrong(SOFTMAX, "e = (1 + (x - x.amax(1, True)) / 1024).clamp(min=0) ** 1024; return e / e.sum(1, True)", "approximate"),
    "rational_tanh": wrong(RNN, "z = self.cell(torch.cat((x, h), 1)).clamp(-3, 3); return self.out(z * (27 + z * z) / (27 + 9 * z * z))", "approximate"),
    "race_on_shared_memory": wrong(MATMUL, "y = a @ b; y[5::7, 3::4] -= (a[:, :16] @ b[:16])[5::7, 3::4]; return y", "race"),
    "lost_atomic_updates": wrong(SUM, "return (x * (torch.arange(150) % 11 != 3)[:, None]).sum(1, True)", "race"),
    "int8_weights": wrong(MLP, "m = self.m; return m[1:](F.linear(x, (m[0].weight * 900).round() / 900, m[0].bias))", "int8"),
    "median_for_mean": wrong(LAYER_NORM, layer_norm(mean="x.median(1, True)[0]"), "median|wrong mean and variance"),
    "spikes_on_large_inputs": wrong(GELU, "return F.gelu(x) + (x > 100.9) * x.sin()", "spike"),
    "nan_from_a_root": wrong(SOFTMAX, "return x.softmax(1) + 0 * (50 - x).sqrt()", "root"),
    "variance_of_large_inputs_is_doubled": wrong(LAYER_NORM, layer_norm(variance="(d * d).mean(1, True) * (1 + 0.003 * (x[:, :1] > 50))"), "variance is .* times"),
    "one_true_fault_and_one_unknown": wrong(MLP, "m = self.m; return F.linear(m[:4](x), m[4].weight) + 0.02 * x[:, :10].sin()", "4.bias", "sine"),
    "nearly_the_tanh_form": wrong(GELU, "return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x ** 3)))", "other constants|gelu is computed by an approximation"),
}
# fmt: on
