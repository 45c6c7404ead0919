"""The manual's links lead somewhere, and its Python examples run as they are printed."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import fuselab.nn
from fuselab import Judge
from fuselab.models import SigmoidResidual
from fuselab.testing import WrongKernel
from manual import PAGES, ROOT, tokens

GEMM_SIGMOID = ROOT / "examples/gemm_sigmoid"


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    found = tokens(page)
    headings = (found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    links = (token.attrs.get("href") or token.attrs.get("src") for token in inline)
    broken = []
    for link in filter(None, links):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def examples(page):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == "python"]


def run(example, device, **given):
    """Runs an example on the device, with the names that its reader brings. Returns all names as it leaves them."""
    names = {"torch": torch, **given}
    exec(example.replace('"cuda"', repr(device)), names)
    return names


@pytest.fixture(scope="module")
def rms_norm():
    return runpy.run_path(str(ROOT / "examples/testing/test_rms_norm.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `fine` one\n\n| links |\n|---|\n| [a](#a-fine-one) [b](#gone) ![c](gone.svg) |\n")
    assert broken_links(page) == ["#gone", "gone.svg"]


def test_no_other_page_has_an_example_that_is_not_run_here():
    with_examples = {page.name for page in PAGES if examples(page)}
    assert with_examples == {"README.md", "testing.md", "nn.md", "bench.md", "tuned.md"}


def test_the_example_of_a_plan_lists_its_candidates(capsys):
    (example,) = examples(ROOT / "docs/tuned.md")
    run(example, "cpu")
    assert "Method.SWAPPED" in capsys.readouterr().out


def test_the_readmes_example_tells_a_right_kernel_from_a_wrong_one(rms_norm):
    (example,) = examples(ROOT / "README.md")
    x, weight = rms_norm["inputs"](torch.float32)
    given = {"reference": rms_norm["reference"], "x": x, "weight": weight}
    run(example, "cpu", my_kernel=rms_norm["RmsNorm"].apply, **given)
    with pytest.raises(WrongKernel, match="gradient of x"):
        run(example, "cpu", my_kernel=rms_norm["ForgetsTheScale"].apply, **given)


def test_the_example_of_a_test_fails_for_the_cause_that_is_printed(rms_norm, device):
    page = ROOT / "docs/testing.md"
    (example,) = examples(page)
    names = run(example, device, my_rms_norm=rms_norm["ForgetsTheScale"].apply, reference=rms_norm["reference"])
    torch.manual_seed(0)
    with pytest.raises(WrongKernel) as failure:
        names["test_rms_norm"]()
    cause = re.search("The cause is [^:]+", str(failure.value))[0]
    assert cause.replace("of sub", "of add") in page.read_text()  # a GPU's derivative is written with a subtraction


@pytest.mark.slow
def test_the_examples_of_fuselab_nn(capsys):
    enabling, layers = examples(ROOT / "docs/nn.md")
    model = torch.nn.Sequential(torch.nn.Linear(8, 16))
    try:
        run(enabling, "cpu", model=model, x=torch.randn(4, 8))
    finally:
        fuselab.nn.disable()
    assert "4 x 8 x 16" in capsys.readouterr().out

    plain = SigmoidResidual(8192, 8192)
    names = run(layers, "cpu", fuselab=fuselab, model=model, plain=plain)
    assert type(names["model"][0]) is torch.nn.Linear and torch.equal(names["layer"].gemm.bias, plain.gemm.bias)


@pytest.mark.slow
def test_the_examples_of_a_judge(tmp_path, monkeypatch):
    one, many = examples(ROOT / "docs/bench.md")
    reference = (GEMM_SIGMOID / "reference.py").read_text().replace("2048", "48").replace("2050", "50")
    attempt = (GEMM_SIGMOID / "candidates/torch_in_place.py").read_text()
    monkeypatch.chdir(tmp_path)
    Path("reference.py").write_text(reference)

    names = run(one, "cpu", source=attempt.replace("sigmoid", "tanh"), prompt="")
    assert names["result"].status == "wrong" and "tanh" in names["prompt"]

    names = run(many, "cpu", Judge=Judge, pairs=[(reference, attempt)])
    assert [result.status for result in names["results"]] == ["correct"]
