"""Right. It returns its output, and computes the softmax again where the reference reads the saved one."""


def run(grad, scores, saved):
    probabilities = scores.softmax(-1)
    weighted = grad * probabilities
    return weighted - probabilities * weighted.sum(-1, keepdim=True)
