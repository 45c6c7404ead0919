"""Wrong attempts by a model that had seen neither the rules nor `corpus`. docs/causes.md gives the result.

They are model-written and model-labelled. The labels were sentences, and the patterns were made from those.
"""

# ruff: noqa: E501

from corpus import Attempt, layer, problem

TOP = """
def tiles(n, size): return [slice(i, min(i + size, n)) for i in range(0, n, size)]
def grid(*sizes): return torch.meshgrid(*[torch.arange(n) for n in sizes], indexing="ij")
def load(t, at): return torch.where((at >= 0) & (at < t.numel()), t.reshape(-1)[at.clamp(0, t.numel() - 1)], 0)
def chan(v, x): return v.reshape(-1, *[1] * (x.dim() - 2))
def heads(x, n): return x.unflatten(-1, (n, -1)).transpose(-2, -3)
def merge(x): return x.transpose(-2, -3).flatten(-2)
def weights(m, tag): return [getattr(m, f"{p}_{tag}") for p in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
"""


def net(forward, *shapes, takes="x", more="", **layers):
    setup = "; ".join([f"self.{name} = nn.{module}" for name, module in layers.items()] + [more] * bool(more))
    return problem(forward, *shapes, setup=setup, takes=takes)


def wrong(of, forward, *faults):
    return Attempt(of, forward, faults, top=TOP)


# fmt: off
PRODUCT = problem("return a @ b", (37, 83), (83, 45), takes="a, b")
SQUARE = problem("return torch.matmul(a, b)", (70, 70), (70, 70), takes="a, b")
PRODUCT_NT = problem("return a @ b.T", (41, 75), (52, 75), takes="a, b")
PRODUCT_TN = problem("return a.T @ b", (67, 39), (67, 50), takes="a, b")
LONG_PRODUCT = problem("return a @ b", (18, 1500), (1500, 22), takes="a, b")
BATCHED = problem("return torch.bmm(a, b)", (5, 23, 43), (5, 43, 29), takes="a, b")
TRIANGULAR = problem("return (a @ b).tril()", "torch.rand(53, 53).tril()", "torch.rand(53, 53).tril()", takes="a, b")
MATVEC = problem("return a @ b", (45, 700), (700, 1), takes="a, b")
GELU = problem("return F.gelu(x)", (13, 777))
ELU = problem("return F.elu(x, alpha=self.alpha)", (15, 421), setup="self.alpha = 0.7")
SWISH = problem("return x * torch.sigmoid(x)", (19, 1100))
TANH = problem("return torch.tanh(x)", (12, 650))
HARDSIGMOID = problem("return F.hardsigmoid(x)", (10, 590))
SOFTMAX = problem("return torch.softmax(x, dim=1)", (14, 1300))
LOG_SOFTMAX = problem("return torch.log_softmax(x, dim=1)", (21, 300))
BATCH_NORM = layer("BatchNorm2d(10)", 6, 10, 13, 11)
GROUP_NORM = layer("GroupNorm(3, 12)", 5, 12, 9, 11)
LAYER_NORM = layer("LayerNorm((6, 9, 10))", 7, 6, 9, 10)
RMS_NORM = problem("return x / torch.sqrt(x.pow(2).mean(1, keepdim=True) + 1e-5)", (5, 14, 9, 11))
L1_NORM = problem("return x / x.abs().sum(1, keepdim=True)", (18, 333))
FROBENIUS = problem("return x / torch.norm(x, p='fro')", (5, 6, 14, 15))
MAX_POOL_3D = layer("MaxPool3d(2, stride=2, padding=1)", 2, 5, 11, 13, 15)
AVG_POOL_2D = layer("AvgPool2d(5)", 3, 6, 33, 42)
ARGMAX = problem("return x.argmax(1)", (5, 90, 37))
CONV_2D = layer("Conv2d(5, 12, 3, padding=1)", 3, 5, 17, 23)
CONV_2D_DILATED = layer("Conv2d(4, 9, (3, 5), padding=(1, 2), dilation=(2, 1))", 3, 4, 19, 22)
CONV_3D = layer("Conv3d(3, 7, 3, bias=False)", 2, 3, 9, 12, 14)
POINTWISE = layer("Conv2d(11, 18, 1, bias=False)", 3, 11, 13, 15)
UP_1D = layer("ConvTranspose1d(6, 9, 3, stride=2, padding=1, dilation=2, bias=False)", 3, 6, 75)
UP_2D = layer("ConvTranspose2d(7, 7, 3, bias=False)", 3, 7, 14, 19)
UP_2D_STRIDED = layer("ConvTranspose2d(5, 9, (3, 5), stride=2, padding=(1, 2))", 2, 5, 11, 14)
UP_3D = layer("ConvTranspose3d(4, 6, 3, bias=False)", 2, 4, 6, 7, 9)
UP_3D_GROUPED = layer("ConvTranspose3d(6, 9, 3, stride=2, padding=1, groups=3, bias=False)", 2, 6, 5, 6, 7)
MASKED_CUMSUM = problem("return (x * mask).cumsum(1)", (11, 450), "torch.randint(0, 2, (11, 450)).bool()", takes="x, mask")
HUBER = problem("return F.smooth_l1_loss(x, y)", (26, 190), (26, 190), takes="x, y")
KL = problem("return F.kl_div(x.log(), y, reduction='batchmean')", "torch.rand(24, 130).softmax(-1)", "torch.rand(24, 130).softmax(-1)", takes="x, y")
TRIPLET = problem("return self.m(a, p, n)", (45, 110), (45, 110), (45, 110), setup="self.m = nn.TripletMarginLoss(margin=1.0)", takes="a, p, n")
SDPA = problem("return F.scaled_dot_product_attention(q, k, v)", (2, 3, 45, 24), (2, 3, 45, 24), (2, 3, 45, 24), takes="q, k, v")
MLP = net("return self.c(F.relu(self.b(F.relu(self.a(x)))))", (19, 90), a="Linear(90, 70)", b="Linear(70, 52)", c="Linear(52, 21)")
NARROW_MLP = net(
    "for fc in self.hidden: x = F.relu(fc(x)); return self.out(x)", (23, 36),
    hidden="ModuleList(nn.Linear(36, 36) for _ in range(4))", out="Linear(36, 14)",
)
LENET = net(
    "x = F.max_pool2d(F.relu(self.c1(x)), 2); x = F.max_pool2d(F.relu(self.c2(x)), 2); return self.f2(F.relu(self.f1(x.flatten(1))))",
    (5, 1, 28, 28), c1="Conv2d(1, 6, 5)", c2="Conv2d(6, 10, 5)", f1="Linear(160, 42)", f2="Linear(42, 10)",
)
VGG = net(
    "x = F.max_pool2d(F.relu(self.c2(F.relu(self.c1(x)))), 2); return self.fc(x.flatten(1))",
    (4, 3, 14, 18), c1="Conv2d(3, 10, 3, padding=1)", c2="Conv2d(10, 12, 3, padding=1)", fc="Linear(756, 15)",
)
RESIDUAL = net(
    "y = F.relu(self.n1(self.c1(x))); return F.relu(self.n2(self.c2(y)) + x)", (4, 10, 13, 15),
    c1="Conv2d(10, 10, 3, padding=1, bias=False)", n1="BatchNorm2d(10)", c2="Conv2d(10, 10, 3, padding=1, bias=False)", n2="BatchNorm2d(10)",
)
TRANSITION = net("return F.avg_pool2d(self.conv(F.relu(self.bn(x))), 2)", (5, 12, 14, 18), bn="BatchNorm2d(12)", conv="Conv2d(12, 7, 1, bias=False)")
FIRE = net(
    "s = F.relu(self.squeeze(x)); return torch.cat([F.relu(self.e1(s)), F.relu(self.e3(s))], 1)", (3, 5, 15, 17),
    squeeze="Conv2d(5, 6, 1)", e1="Conv2d(6, 11, 1)", e3="Conv2d(6, 11, 3, padding=1)",
)
SHUFFLE = net(
    "y = F.relu(self.n1(self.c1(x))); y = self.dw(y); y = y.unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2); return F.relu(self.n2(self.c2(y))) + x",
    (3, 18, 11, 13), c1="Conv2d(18, 12, 1, groups=3, bias=False)", n1="BatchNorm2d(12)", dw="Conv2d(12, 12, 3, padding=1, groups=12, bias=False)",
    c2="Conv2d(12, 18, 1, groups=3, bias=False)", n2="BatchNorm2d(18)",
)
STAGE = net(
    "x = F.max_pool2d(F.relu(self.bn(self.conv(x))), 2); return self.fc(x.mean((2, 3)))", (5, 3, 22, 26),
    conv="Conv2d(3, 14, 3, padding=1)", bn="BatchNorm2d(14)", fc="Linear(14, 10)",
)
EXCITE = net(
    "y = F.relu(self.conv(x)); g = torch.sigmoid(self.f2(F.relu(self.f1(y.mean((2, 3)))))); return y * g[:, :, None, None]", (4, 6, 11, 13),
    conv="Conv2d(6, 20, 3, padding=1)", f1="Linear(20, 10)", f2="Linear(10, 20)",
)
UNET = net(
    "e = torch.softmax(self.bn(self.enc(x)), -1); u = self.up(self.mid(F.max_pool2d(e, 2))); return self.dec(torch.cat((u, e), 1))", (3, 4, 14, 18),
    enc="Conv2d(4, 6, 3, padding=1)", bn="BatchNorm2d(6)", mid="Conv2d(6, 12, 3, padding=1)", up="ConvTranspose2d(12, 6, 2, 2)", dec="Conv2d(12, 5, 3, padding=1)",
)
CAUSAL = net(
    "q, k, v = (t.unflatten(-1, (4, 12)).transpose(1, 2) for t in self.qkv(x).split(48, 2)); s = q @ k.transpose(-2, -1) / 12 ** 0.5; "
    "p = F.softmax(s.masked_fill(self.mask[:21, :21] == 0, float('-inf')), -1); return self.proj((p @ v).transpose(1, 2).flatten(2))",
    (3, 21, 48), qkv="Linear(48, 144)", proj="Linear(48, 48)", more="self.register_buffer('mask', torch.ones(30, 30).tril())",
)
BLOCK = net(
    "q, k, v = (t.unflatten(-1, (3, 12)).transpose(1, 2) for t in self.qkv(self.n1(x)).chunk(3, -1)); "
    "x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)); "
    "return x + self.down(F.gelu(self.up(self.n2(x)), approximate='tanh'))",
    (3, 19, 36), n1="LayerNorm(36)", qkv="Linear(36, 108)", proj="Linear(36, 36)", n2="LayerNorm(36)", up="Linear(36, 144)", down="Linear(144, 36)",
)
VISION_ATTENTION = net(
    "t = x.flatten(2).permute(2, 0, 1); t = self.norm(self.attn(t, t, t)[0] + t); return t.permute(1, 2, 0).reshape(x.shape)", (2, 40, 5, 7),
    attn="MultiheadAttention(40, 4)", norm="LayerNorm(40)",
)
PATCHES = net(
    "t = self.embed(x).flatten(2).transpose(1, 2) + self.pos; t = t + self.down(F.gelu(self.up(self.norm(t)))); return self.head(t.mean(1))", (4, 3, 15, 18),
    embed="Conv2d(3, 28, 3, 3)", norm="LayerNorm(28)", up="Linear(28, 56)", down="Linear(56, 28)", head="Linear(28, 10)",
    more="self.pos = nn.Parameter(torch.randn(1, 30, 28))",
)
RNN_CELL = net("return self.h2o(torch.tanh(self.i2h(torch.cat((x, h), 1))))", (13, 44), (13, 30), takes="x, h", i2h="Linear(74, 30)", h2o="Linear(30, 17)")
RNN = net("return self.fc(self.rnn(x, h0)[0])", (9, 5, 22), (1, 5, 26), takes="x, h0", rnn="RNN(22, 26)", fc="Linear(26, 11)")
LSTM = net(
    "return self.fc(self.rnn(x, (h0, c0))[0][:, -1])", (5, 7, 18), (2, 5, 22), (2, 5, 22), takes="x, h0, c0",
    rnn="LSTM(18, 22, 2, batch_first=True)", fc="Linear(22, 10)",
)
LSTM_CELLS = net("return self.rnn(x, (h0, c0))[1][1]", (5, 6, 14), (2, 5, 20), (2, 5, 20), takes="x, h0, c0", rnn="LSTM(14, 20, 2, batch_first=True)")
GRU = net("return self.rnn(x, h0)[0]", (9, 5, 15), (2, 5, 21), takes="x, h0", rnn="GRU(15, 21, 2)")
BI_GRU = net("return self.rnn(x, h0)[0]", (10, 3, 17), (2, 3, 19), takes="x, h0", rnn="GRU(17, 19, bidirectional=True)")

HELD_OUT = {
    "matmul_k_tail_dropped": wrong(PRODUCT, "return sum(a[:, s] @ b[s] for s in tiles(83 // 16 * 16, 16))", "drops the last 3"),
    "matmul_grid_rounded_down": wrong(SQUARE, "i, j = grid(70, 70); n = 70 // 16 * 16; return torch.where((i < n) & (j < n), a @ b, 0)", "never writes rows 64 to 69.* columns 64 to 69"),
    "bmm_b_batch_offset_missing": wrong(BATCHED, "return a @ b[0]", "second operand.* no batch offset"),
    "matmul_half_accumulator": wrong(LONG_PRODUCT, "acc = a.new_zeros(18, 22); for s in tiles(1500, 16): acc = (acc + a[:, s] @ b[s]).half().to(a.dtype); return acc", "accumulates in .*fp16.* 16"),
    "triangular_k_bound_exclusive": wrong(TRIANGULAR, "return ((a - a.diagonal().diag()) @ b).tril()", "diagonal of its first"),
    "matvec_only_first_warp": wrong(MATVEC, "keep = torch.arange(700) % 256 < 32; return a[:, keep] @ b[keep]", "first warp.* 256"),
    "gelu_tanh_form": wrong(GELU, "return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x ** 3)))", "tanh form"),
    "elu_alpha_ignored_vector_tail": wrong(ELU, "y = torch.where(x > 0, x, torch.expm1(x)); return torch.where(torch.arange(x.numel()).view(x.shape) < x.numel() // 4 * 4, y, 0)", r"0\.7.* left out|alpha", "never writes.* 6,312"),
    "swish_grid_capped": wrong(SWISH, "y = torch.zeros_like(x); n = 64 * 256; t = x.reshape(-1)[:n]; y.view(-1)[:n] = t * torch.sigmoid(t); return y", "never writes.* 16,384"),
    "tanh_from_exp_overflows": wrong(TANH, "e = torch.exp(2 * x); return (e - 1) / (e + 1)", "tanh.* overflow"),
    "hardsigmoid_slope": wrong(HARDSIGMOID, "return (x * 0.2 + 0.5).clamp(0, 1)", r"argument.* 1\.2"),
    "softmax_no_max": wrong(SOFTMAX, "e = torch.exp(x); return e / e.sum(1, keepdim=True)", "not subtract the maximum"),
    "log_softmax_masked_lanes_zero": wrong(LOG_SOFTMAX, "t = F.pad(x, (0, 212), value=0.0); return x - t.logsumexp(1, keepdim=True)", "masked lanes.* 512"),
    "log_softmax_max_not_added_back": wrong(LOG_SOFTMAX, "m = x.amax(1, keepdim=True); return x - (x - m).exp().sum(1, keepdim=True).log()", "from before sub #1"),
    "batch_norm_always_running": wrong(BATCH_NORM, "m = self.m; return (x - chan(m.running_mean, x)) * torch.rsqrt(chan(m.running_var, x) + m.eps) * chan(m.weight, x) + chan(m.bias, x)", "wrong mode.* running"),
    "group_norm_affine_by_group": wrong(GROUP_NORM, "c = torch.arange(12) // 4; return F.group_norm(x, 3) * chan(self.m.weight[c], x) + chan(self.m.bias[c], x)", "indexed by group"),
    "group_norm_count_and_no_affine": wrong(GROUP_NORM, "g = x.reshape(5, 3, -1); mean = g.mean(2, keepdim=True); var = ((g - mean) ** 2).sum(2, keepdim=True) / 99; y = ((g - mean) * torch.rsqrt(var + 1e-5)).reshape(x.shape); return y", "variance.* divides by 99", "affine.* left out"),
    "layer_norm_one_pass_variance": wrong(LAYER_NORM, "d = (1, 2, 3); mean = x.mean(d, keepdim=True); var = (x * x).mean(d, keepdim=True) - mean * mean; return (x - mean) * torch.rsqrt(var + 1e-5) * self.m.weight + self.m.bias", r"E\[z"),
    "rms_norm_channels_assumed_contiguous": wrong(RMS_NORM, "t = x.reshape(-1, 14); return (t * torch.rsqrt((t * t).mean(1, keepdim=True) + 1e-5)).reshape(x.shape)", "14 neighbours in memory"),
    "l1_norm_no_abs": wrong(L1_NORM, "return x / x.sum(1, keepdim=True)", "abs is left out"),
    "max_pool_3d_no_pad_offset_zero_start": wrong(MAX_POOL_3D, "return F.max_pool3d(F.pad(x, (0, 2) * 3, value=-torch.inf), 2, 2).clamp(min=0)", "not subtract its padding", "starts from 0"),
    "avg_pool_2d_default_stride_one": wrong(AVG_POOL_2D, "return F.avg_pool2d(x, 5, 1)[..., :6, :8].contiguous()", "ignores its stride"),
    "conv_2d_bias_missing": wrong(CONV_2D, "return F.conv2d(x, self.m.weight, None, padding=1)", "bias is ignored"),
    "conv_2d_columns_unchecked": wrong(CONV_2D, "h, w, i, j = grid(17, 23, 3, 3); r, c = h + i - 1, w + j - 1; base = torch.arange(15).view(3, 5, 1, 1, 1, 1) * 391; p = load(x, base + r * 23 + c) * ((r >= 0) & (r < 17)); return torch.einsum('nchwij,ocij->nohw', p, self.m.weight).contiguous() + chan(self.m.bias, x)", "not check.* last axis"),
    "conv_2d_padding_swapped_bias_per_channel": wrong(CONV_2D_DILATED, "t = F.pad(x, (1, 3, 2, 0)); return F.conv2d(t, self.m.weight, self.m.bias * 4, dilation=(2, 1))", "paddings.* swapped", "bias.* by 4"),
    "conv_3d_height_width_swapped": wrong(CONV_3D, "n, c, d, h, w = grid(*x.shape); return F.conv3d(load(x, ((n * 3 + c) * 9 + d) * 168 + h * 12 + w), self.m.weight)", "row stride of 12"),
    "pointwise_output_channels_last": wrong(POINTWISE, "y = x.permute(0, 2, 3, 1) @ self.m.weight.flatten(1).T; return y.reshape(3, 18, 13, 15)", "written as channels-last"),
    "up_1d_padding_sign": wrong(UP_1D, "y = F.pad(F.conv_transpose1d(x, self.m.weight, None, 2, 0, dilation=2), (1, 1)); s = 1 - 1; return y[..., s:s + 151].contiguous()", "adds its padding"),
    "up_2d_filter_not_flipped": wrong(UP_2D, "return F.conv2d(x, self.m.weight.transpose(0, 1), padding=2)", "mirrored"),
    "up_3d_weight_layout": wrong(UP_3D, "return F.conv_transpose3d(x, self.m.weight.reshape(6, 4, 3, 3, 3).transpose(0, 1))", "weight is read transposed"),
    "up_3d_group_offset_missing": wrong(UP_3D_GROUPED, "return F.conv_transpose3d(x[:, :2].repeat(1, 3, 1, 1, 1), self.m.weight, None, 2, 1, groups=3)", "first group's input"),
    "huber_linear_branch_offset": wrong(HUBER, "d = (x - y).abs(); return torch.where(d < 1, 0.5 * d * d, d).mean()", r"subtraction of 0\.5.* left out"),
    "kl_mean_over_elements": wrong(KL, "return (torch.xlogy(y, y) - y * x.log()).sum() / x.numel()", "divides by 3,120"),
    "attention_no_scale": wrong(SDPA, "return torch.softmax(q @ k.transpose(-1, -2), -1) @ v", "scaled by 1,"),
    "flash_accumulator_not_rescaled": wrong(SDPA, "m = torch.full_like(q[..., :1], -torch.inf); l = acc = 0; for t in tiles(45, 16):\n    s = q @ k[:, :, t].transpose(-1, -2) / 24 ** 0.5\n    new = torch.maximum(m, s.amax(-1, keepdim=True))\n    p, r = (s - new).exp(), (m - new).exp()\n    m, l, acc = new, l * r + p.sum(-1, keepdim=True), acc + p @ v[:, :, t]\nreturn acc / l", "not rescale earlier weights"),
    "mlp_weights_untransposed": wrong(MLP, "f = lambda t, m: t @ m.weight.reshape(m.in_features, m.out_features) + m.bias; return f(F.relu(f(F.relu(f(x, self.a)), self.b)), self.c)", "every Linear's weight is read transposed"),
    "mlp_k_tail_dropped": wrong(MLP, "f = lambda t, m: sum(t[:, s] @ m.weight[:, s].T for s in tiles(m.in_features // 16 * 16, 16)) + m.bias; return f(F.relu(f(F.relu(f(x, self.a)), self.b)), self.c)", "every linear.* whole tiles of 16"),
    "lenet_flatten_channels_last": wrong(LENET, "x = F.max_pool2d(F.relu(self.c1(x)), 2); x = F.max_pool2d(F.relu(self.c2(x)), 2); return self.f2(F.relu(self.f1(x.permute(0, 2, 3, 1).flatten(1))))", "channels-last"),
    "lenet_pool_misses_corner": wrong(LENET, "pool = lambda t: torch.stack([t[..., i::2, j::2] for i, j in ((0, 0), (0, 1), (1, 0), (1, 0))]).amax(0); x = pool(F.relu(self.c2(pool(F.relu(self.c1(x)))))); return self.f2(F.relu(self.f1(x.flatten(1))))", "corner"),
    "residual_relu_before_add": wrong(RESIDUAL, "y = self.n2(self.c2(F.relu(self.n1(self.c1(x))))); return F.relu(y) + x", "residual comes after.* relu"),
    "residual_norms_folded": wrong(RESIDUAL, "s = lambda n: n.weight * torch.rsqrt(n.running_var + n.eps); f = lambda t, c, n: F.conv2d(t, c.weight * s(n).view(-1, 1, 1, 1), n.bias - n.running_mean * s(n), padding=1); return F.relu(f(F.relu(f(x, self.c1, self.n1)), self.c2, self.n2) + x)", "wrong mode.* running"),
    "transition_pool_before_relu": wrong(TRANSITION, "y = self.bn(x); return self.conv(F.relu(F.avg_pool2d(y, 2)))", "avg_pool2d comes before.* relu"),
    "fire_padding_reads_bias": wrong(FIRE, "s = F.relu(self.squeeze(x)); p = F.relu(self.squeeze(F.pad(x, (1, 1, 1, 1)))); return torch.cat([F.relu(self.e1(s)), F.relu(F.conv2d(p, self.e3.weight, self.e3.bias))], 1)", "pads with what the convolution before"),
    "stage_fold_drops_conv_bias": wrong(STAGE, "y = F.conv2d(x, self.conv.weight, None, padding=1); return self.fc(F.max_pool2d(F.relu(self.bn(y)), 2).mean((2, 3)))", "conv.bias is ignored"),
    "excite_bias_index_and_pool_sum": wrong(EXCITE, "y = F.conv2d(x, self.conv.weight, padding=1); i = torch.arange(y.numel()).view(y.shape); y = F.relu(y + self.conv.bias[i % 20]); g = torch.sigmoid(self.f2(F.relu(self.f1(y.sum((2, 3)))))); return y * g[:, :, None, None]", "conv.bias by the flat index", "not divide by the count"),
    "unet_softmax_over_channels": wrong(UNET, "e = torch.softmax(self.bn(self.enc(x)), 1); u = self.up(self.mid(F.max_pool2d(e, 2))); return self.dec(torch.cat((u, e), 1))", "along dimension 1"),
    "causal_heads_merged_without_transpose": wrong(CAUSAL, "q, k, v = (heads(t, 4) for t in self.qkv(x).split(48, 2)); i, j = grid(21, 21); y = (q @ k.transpose(-1, -2) / 12 ** 0.5).masked_fill(j > i, -torch.inf).softmax(-1) @ v; return self.proj(y.reshape(x.shape))", "transpose.* left out|as if it were contiguous"),
    "causal_mask_stride_and_no_proj_bias": wrong(CAUSAL, "q, k, v = (heads(t, 4) for t in self.qkv(x).split(48, 2)); i, j = grid(21, 21); s = (q @ k.transpose(-1, -2) / 12 ** 0.5).masked_fill(load(self.mask, i * 21 + j) == 0, -1e30); return F.linear(merge(s.softmax(-1) @ v), self.proj.weight, None)", "stride", "proj.bias is ignored"),
    "block_residual_from_normed": wrong(BLOCK, "h = self.n1(x); q, k, v = (heads(t, 3) for t in self.qkv(h).chunk(3, -1)); x = x + self.proj(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True))); h = self.n2(x); return h + self.down(F.gelu(self.up(h), approximate='tanh'))", "layer_norm.* in place of the residual"),
    "block_qkv_interleaved": wrong(BLOCK, "t = self.qkv(self.n1(x)); q, k, v = t.reshape(3, 19, 3, 3, 12).permute(3, 0, 2, 1, 4); x = x + self.proj(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True))); return x + self.down(F.gelu(self.up(self.n2(x)), approximate='tanh'))", "interleaved, in runs of 12"),
    "block_norm_padded_variance": wrong(BLOCK, "dev = lambda t: F.pad(t, (0, 28)) - t.mean(-1, keepdim=True); norm = lambda t, n: dev(t)[..., :36] * torch.rsqrt((dev(t) ** 2).sum(-1, keepdim=True) / 36 + n.eps) * n.weight + n.bias; q, k, v = (heads(t, 3) for t in self.qkv(norm(x, self.n1)).chunk(3, -1)); x = x + self.proj(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True))); return x + self.down(F.gelu(self.up(norm(x, self.n2)), approximate='tanh'))", "every var_mean.* masked lanes"),
    "block_no_causal_mask_and_gelu_constant": wrong(BLOCK, "q, k, v = (heads(t, 3) for t in self.qkv(self.n1(x)).chunk(3, -1)); x = x + self.proj(merge(F.scaled_dot_product_attention(q, k, v))); u = self.up(self.n2(x)); return x + self.down(0.5 * u * (1 + torch.tanh((u + 0.044715 * u ** 3))))", "mask.* left out", r"0\.797885.* left out"),
    "vision_attention_strided_residual": wrong(VISION_ATTENTION, "t = x.flatten(2).permute(2, 0, 1); t = self.norm(self.attn(t, t, t)[0] + x.reshape(t.shape)); return t.permute(1, 2, 0).reshape(x.shape)", "add is a strided view"),
    "vision_attention_norm_no_affine": wrong(VISION_ATTENTION, "t = x.flatten(2).permute(2, 0, 1); t = F.layer_norm(self.attn(t, t, t)[0] + t, (40,)); return t.permute(1, 2, 0).reshape(x.shape)", "affine.* left out"),
    "patches_gelu_sigmoid_form": wrong(PATCHES, "t = self.embed(x).flatten(2).transpose(1, 2) + self.pos; u = self.up(self.norm(t)); t = t + self.down(u * torch.sigmoid(1.702 * u)); return self.head(t.mean(1))", "sigmoid form"),
    "rnn_cell_weight_halves_swapped": wrong(RNN_CELL, "w = self.i2h.weight; wx, wh = w[:, 30:], w[:, :30]; return self.h2o(torch.tanh(x @ wx.T + h @ wh.T + self.i2h.bias))", "cat.* swapped"),
    "lstm_hidden_bias_missing": wrong(LSTM_CELLS, "cs = []; for n in range(2):\n    wi, wh, bi, bh = weights(self.rnn, f'l{n}')\n    h, c, ys = h0[n], c0[n], []\n    for t in x.unbind(1):\n        i, f, g, o = (F.linear(t, wi, bi) + F.linear(h, wh, None)).chunk(4, 1)\n        c = f.sigmoid() * c + i.sigmoid() * g.tanh()\n        h = o.sigmoid() * c.tanh()\n        ys.append(h)\n    x = torch.stack(ys, 1)\n    cs.append(c)\nreturn torch.stack(cs)", "bias_hh.* ignored"),
    "lstm_initial_state_ignored_and_bias_missing": wrong(LSTM, "for n in range(2):\n    wi, wh, bi, bh = weights(self.rnn, f'l{n}')\n    h, c, ys = torch.zeros_like(h0[n]), torch.zeros_like(c0[n]), []\n    for t in x.unbind(1):\n        i, f, g, o = (F.linear(t, wi, bi) + F.linear(h, wh, None)).chunk(4, 1)\n        c = f.sigmoid() * c + i.sigmoid() * g.tanh()\n        h = o.sigmoid() * c.tanh()\n        ys.append(h)\n    x = torch.stack(ys, 1)\nreturn self.fc(x[:, -1])", "ignores the initial state", "bias_hh.* ignored"),
    "gru_bias_outside_reset": wrong(GRU, "for n in range(2):\n    wi, wh, bi, bh = weights(self.rnn, f'l{n}')\n    h, ys = h0[n], []\n    for t in x:\n        (xr, xz, xn), (hr, hz, hn) = F.linear(t, wi, bi).chunk(3, 1), F.linear(h, wh, bh).chunk(3, 1)\n        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()\n        c = torch.tanh(xn + r * (hn - bh[42:]) + bh[42:])\n        h = (1 - z) * c + z * h\n        ys.append(h)\n    x = torch.stack(ys)\nreturn x", "bias after the reset gate"),
    "bi_gru_backward_outputs_reversed": wrong(BI_GRU, "both = []; for d, tag in enumerate(('l0', 'l0_reverse')):\n    wi, wh, bi, bh = weights(self.rnn, tag)\n    h, ys = h0[d], []\n    for t in x.flip(0) if d else x:\n        (xr, xz, xn), (hr, hz, hn) = F.linear(t, wi, bi).chunk(3, 1), F.linear(h, wh, bh).chunk(3, 1)\n        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()\n        h = (1 - z) * torch.tanh(xn + r * hn) + z * h\n        ys.append(h)\n    both.append(torch.stack(ys))\nreturn torch.cat(both, 2)", "reverse order of time"),
}

# From the half that was not held out, for the rules that no attempt above needs.
OTHERS = {
    "matmul_nt_k_loads_unmasked": wrong(PRODUCT_NT, "i, k = grid(41, 96); j, l = grid(52, 96); return load(a, i * 75 + k) @ load(b, j * 75 + l).T", "not mask its last tile of 32"),
    "matmul_tn_wrong_leading_dimension": wrong(PRODUCT_TN, "i, k = grid(39, 67); return load(a, k * 50 + i) @ b", "row stride of 50"),
    "bmm_batch_stride_and_k_tail": wrong(BATCHED, "n, i, k = grid(5, 23, 43); t = load(a, n * 23 * 29 + i * 43 + k); e = 43 // 8 * 8; return t[..., :e] @ b[:, :e]", "batch stride of 667", "drops the last 3"),
    "layer_norm_last_axis_only": wrong(LAYER_NORM, "return F.layer_norm(x, (10,)) * self.m.weight + self.m.bias", "along dimension 3"),
    "frobenius_root_per_block": wrong(FROBENIUS, "p = torch.stack([(x.reshape(-1)[s] ** 2).sum() for s in tiles(x.numel(), 1024)]); return x / p.sqrt().sum()", "root of each block of 1024"),
    "argmax_index_within_tile": wrong(ARGMAX, "return x.argmax(1) % 32", "index within a block of 32"),
    "up_2d_no_divisibility_check": wrong(UP_2D_STRIDED, "h, w, i, j = grid(21, 27, 3, 5); r, c = h + 1 - i, w + 2 - j; ok = (r >= 0) & (r // 2 < 11) & (c >= 0) & (c // 2 < 14); r, c = (r // 2).clamp(0, 10), (c // 2).clamp(0, 13); y = torch.stack([torch.einsum('chwij,coij->ohw', t[:, r, c] * ok, self.m.weight) for t in x]); return y + chan(self.m.bias, y)", "without a test for a remainder"),
    "masked_cumsum_carry_and_masked_store": wrong(MASKED_CUMSUM, "p = [(x * mask)[:, s].cumsum(1) for s in tiles(450, 128)]; y = torch.cat([t + sum(u[:, -1:] for u in p[max(i - 1, 0):i]) for i, t in enumerate(p)], 1); return y * mask", "previous block of 128", "done again after"),
    "triplet_squared_and_no_hinge": wrong(TRIPLET, "dp, dn = (((a - t + 1e-6) ** 2).sum(1) for t in (p, n)); return (dp - dn + 1).mean()", "square root.* left out", "clamp_min.* left out"),
    "mlp_bias_after_relu": wrong(NARROW_MLP, "for fc in self.hidden: x = F.relu(x @ fc.weight.T) + fc.bias; return self.out(x)", "bias of every linear is added after"),
    "vgg_tile_halo_missing": wrong(VGG, "f = lambda t, c: torch.cat([torch.cat([c(t[:, :, r, s]) for s in tiles(18, 8)], 3) for r in tiles(14, 8)], 2); x = F.relu(f(F.relu(f(x, self.c1)), self.c2)); return self.fc(F.max_pool2d(x, 2).flatten(1))", "no halo.* 8"),
    "fire_concat_ignores_batch": wrong(FIRE, "s = F.relu(self.squeeze(x)); parts = [F.relu(self.e1(s)), F.relu(self.e3(s))]; return torch.cat(parts, 0).reshape(3, 22, 15, 17)", "one after another in memory"),
    "shuffle_inverse_permutation": wrong(SHUFFLE, "y = self.dw(F.relu(self.n1(self.c1(x)))); y = y.unflatten(1, (4, 3)).transpose(1, 2).flatten(1, 2); return F.relu(self.n2(self.c2(y))) + x", "4 x 3, and not 3 x 4"),
    "stage_norm_per_sample": wrong(STAGE, "y = self.conv(x); n = self.bn; z = n(y); if self.training: z = F.instance_norm(y, weight=n.weight, bias=n.bias, eps=n.eps); return self.fc(F.max_pool2d(F.relu(z), 2).mean((2, 3)))", "over each sample"),
    "excite_gate_batch_offset_missing": wrong(EXCITE, "y = F.relu(self.conv(x)); g = torch.sigmoid(self.f2(F.relu(self.f1(y.mean((2, 3)))))); return y * g[:1, :, None, None]", "broadcast operand by dimension 1"),
    "causal_mask_by_block": wrong(CAUSAL, "q, k, v = (heads(t, 4) for t in self.qkv(x).split(48, 2)); i, j = grid(21, 21); s = q @ k.transpose(-1, -2) / 12 ** 0.5; return self.proj(merge(s.masked_fill(j // 8 > i // 8, -torch.inf).softmax(-1) @ v))", "whole tiles of 8.* diagonal"),
    "rnn_state_not_carried": wrong(RNN, "wi, wh, bi, bh = weights(self.rnn, 'l0'); h, ys = h0[0], []; for t in x:\n    h = torch.tanh(F.linear(t, wi, bi) + F.linear(h0[0], wh, bh))\n    ys.append(h)\nreturn self.fc(torch.stack(ys))", "never updates its hidden state"),
    "lstm_gate_order": wrong(LSTM, "for n in range(2):\n    wi, wh, bi, bh = weights(self.rnn, f'l{n}')\n    h, c, ys = h0[n], c0[n], []\n    for t in x.unbind(1):\n        i, f, o, g = (F.linear(t, wi, bi) + F.linear(h, wh, bh)).chunk(4, 1)\n        c = f.sigmoid() * c + i.sigmoid() * g.tanh()\n        h = o.sigmoid() * c.tanh()\n        ys.append(h)\n    x = torch.stack(ys, 1)\nreturn self.fc(x[:, -1])", "order i, f, o, g,"),
}
# fmt: on
