import pytest
import torch

from narrowgauge.decoder.sampler import SLOTS, Sampler, Sampling


def make(logits, sampling, prompts=None, stops=(), pad=0):
    sampler = Sampler(
        len(logits) + 1, logits.shape[1], torch.zeros(len(logits) + 1, dtype=torch.long, device=logits.device)
    )
    sampler.begin(sampling, sampler.tokens[:-1, None] if prompts is None else prompts, list(stops), pad)
    return sampler


def step(sampler, logits):
    sampler.draw()
    sampler(logits)
    return sampler.tokens[: len(logits)].tolist()


def kept_by_formula(logits, sampling):
    """Those that fewer than k beat, with less than p of the weight between them. And those too near to tell."""
    scores = logits.double() / sampling.temperature
    falling = scores.sort(descending=True).values
    rank = torch.searchsorted(-falling, -scores)
    kept = rank < (sampling.top_k or scores.shape[1])
    weights = (falling - falling[:, :1]).exp() * (
        torch.arange(scores.shape[1], device=scores.device) < kept.sum(1, True)
    )
    above = ((weights.cumsum(1) - weights) / weights.sum(1, True)).gather(1, rank)
    top_p = 2 if sampling.top_p is None else sampling.top_p
    return kept & ((above < top_p) | (rank == 0)), ((above - top_p).abs() < 1e-5) & (rank > 0)


@pytest.mark.parametrize(("vocabulary", "dtype"), [(201088, torch.bfloat16), (32001, torch.float16)])
@pytest.mark.parametrize(
    ("top_k", "top_p"),
    [(None, None), (1, None), (50, None), (30000, None), (None, 0.9), (None, 0.0), (40, 0.5), (7, 0.999)],
)
def test_just_the_kept_tokens_can_win(device, vocabulary, dtype, top_k, top_p):
    torch.manual_seed(0)
    logits = (torch.randn(3, vocabulary) * torch.tensor([[0.3], [3], [8]]) - torch.tensor([[5], [0], [0]])).to(
        device, dtype
    )
    sampling = Sampling(draws=True, temperature=0.7, top_k=top_k, top_p=top_p)
    sampler, (kept, unsure) = make(logits, sampling), kept_by_formula(logits, sampling)
    for _ in range(2):
        tokens = step(sampler, logits)
        lucky = logits.double() / 0.7 - sampler.noise[:3].double().log()
        assert tokens == lucky.masked_fill(~kept, -torch.inf).argmax(1).tolist()
    # With all the luck, the worst token that is kept wins, and the best that is dropped does not.
    worst = logits.masked_fill(~kept | unsure, torch.inf).argmin(1, True)
    sampler.noise.fill_(1e30)[:3].masked_fill_(~kept & ~unsure, 1e-37).scatter_(1, worst, 1e-30)
    sampler(logits)
    assert sampler.tokens[:3].tolist() == worst[:, 0].tolist()


def test_penalties_stops_and_padding(device):
    logits = torch.full((2, 5000), -9.0, dtype=torch.bfloat16, device=device)
    logits[0, [10, 4999, 30, 2048]] = logits.new_tensor([8, 7, 5, 5])
    logits[1, [10, 20, 4999]] = logits.new_tensor([-1, -1.5, -1.75])
    sampler = make(
        logits, Sampling(2.0, torch.tensor([0, 1]), 2), torch.tensor([[10, 7], [10, 7]], device=device), [4999], pad=3
    )
    chosen = [step(sampler, logits) for _ in range(SLOTS)]
    assert chosen == [[30, 10], [2048, 20], [4999, 4999], [3, 3]] == sampler.reports[:, :2].tolist()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(draws=True, top_k=3, top_p=0.5)])
def test_a_row_without_a_finite_best_reports_it(device, sampling):
    logits = torch.zeros(4, 5000, dtype=torch.bfloat16, device=device)
    logits[0, 9], logits[1, 4000], logits[2, 17], logits[3] = 99, -torch.nan, torch.inf, -torch.inf
    sampler = make(logits, sampling)
    assert all(0 <= token < 5000 for token in step(sampler, logits))
    assert sampler.reports[0, :4].tolist() == [9, -1, -1, -1]
