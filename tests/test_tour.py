"""Run the tour's scripts at a small size. Each script asserts its own claims."""

import re
from pathlib import Path

import pytest
from support import ROOT, run_python


def run_tour_script(number, *arguments):
    (script,) = (ROOT / "examples" / "tour").glob(f"{number}_*.py")
    out, _ = run_python(script, *arguments, env={"PYTHONUTF8": "1"})
    assert "trust_remote_code" not in out
    return out


@pytest.mark.slow
def test_causal_mask_example(text_run):
    assert int(re.search(r"(\d+)%", run_tour_script(1, text_run))[1]) > 80 and Path("triangle.png").exists()


@pytest.mark.slow
def test_loss_and_kv_cache_example():
    cached_flops, uncached_flops = (
        int(count.replace(",", "")) for count in re.findall(r"\d+,[\d,]+", run_tour_script(2))
    )
    assert uncached_flops > 10 * cached_flops


@pytest.mark.slow
def test_samplers_produce_different_text(text_run):
    assert len({line[16:] for line in run_tour_script(3, text_run, "The").splitlines()}) == 6


@pytest.mark.slow
def test_beam_search_lowers_perplexity(text_run, text_file):
    greedy, beams = map(float, run_tour_script(4, text_run, text_file).splitlines()[-1].split()[:2])
    assert 1 < beams < greedy


@pytest.mark.slow
def test_speculative_decoding_preserves_the_output(text_file):
    assert "All 20 outputs are identical" in run_tour_script(5, text_file, 0.05)


@pytest.mark.slow
def test_architecture_ablation_example(text_file):
    scores = re.findall(r"([\d.]+) bits per byte", run_tour_script(6, text_file, 2))
    assert len(set(scores)) == 4 and Path("classic_and_modern.png").exists()


@pytest.mark.ecosystem
def test_model_families_example(text_run):
    out = run_tour_script(7, text_run)
    assert "[تهران]" in out and "Das Haus ist klein" in out and Path("three_families.png").exists()
