"""DDP, with two real gloo processes."""

import socket

import pytest
import torch

import lightning_imbalance as li
from tests import tiny, two_ranks
from tests.sampling.resuming import assert_same_ending, plain
from tests.sampling.toys import METHODS, Y, assert_followed


def saved_results():
    return [torch.load(f"rank-{rank}.pt", weights_only=True) for rank in (0, 1)]


def assert_one_plan(ranks, methods=METHODS):
    for method in methods:
        (first, first_state), (second, second_state) = (results[method] for results in ranks)
        assert first_state == second_state
        whole = {e: [seen for pair in zip(first[e], second[e], strict=True) for seen in pair] for e in first}
        assert_followed(method, whole, draws=62)  # 61 rows, and one again so that the shards are equal


def test_two_processes(encoder, subtests):
    two_ranks.write_data()
    tiny.finish(tiny.run_python("-m", "tests.two_ranks", encoder, 1))
    ranks = saved_results()
    with subtests.test("the shards add up to one draw from one history"):
        assert_one_plan(ranks)
        assert all(ranks[0]["trained", index] == ranks[1]["trained", index] for index in range(3))
    with subtests.test("a resumed run ends as an unbroken one"):
        for results in ranks:
            for key in ((method, name) for method in METHODS for name in two_ranks.RESUMED):
                assert_same_ending(*results[key])
    with subtests.test("multi-label ranks agree, and resume exactly"):
        for key in (("sets", "sabi"), ("sets", "rebalance")):
            assert_same_ending(*ranks[0][key])
            assert plain(ranks[0][key][1][1]) == plain(ranks[1][key][1][1])
    with subtests.test("a batch sampler's batches, a stream's counts and the plain sampler's draws are shared out"):
        (first, first_state), (second, second_state) = (results["grouped"] for results in ranks)
        assert first_state == second_state and len(first) == len(second) and first != second
        assert ranks[0]["stream"] == ranks[1]["stream"] and ranks[0]["stream"][0] == [2 * 40, 2 * 15, 2 * 5]
        assert [*ranks[0]["sampler"], *ranks[1]["sampler"]] == [
            *(whole := [*li.RebalancedSampler(Y)])[::2],
            *whole[1::2],
            whole[0],
        ]
    with subtests.test("scores equal one device's"):
        assert all(data.rows["split"].eq("test").sum() % 2 for _, data in two_ranks.tasks(encoder))
        assert ranks[0]["evaluated"] == [pytest.approx(scores, abs=1e-5) for scores in two_ranks.evaluate(encoder)]
    with subtests.test("the same weights pick the same examples"):
        assert ranks[0]["picks"] == ranks[1]["picks"] == two_ranks.picks_with_fixed_weights(encoder)
    with subtests.test("Rebalance finds the head and the offsets that one device does"):
        alone = two_ranks.rebalanced_with_fixed_weights(encoder)
        assert ranks[0]["rebalanced"] == ranks[1]["rebalanced"] == pytest.approx(alone, abs=1e-3)
    with subtests.test("adapters train after a frozen stage"):
        assert ranks[0]["adapted"][0] and ranks[0]["adapted"] == ranks[1]["adapted"]
    with subtests.test("ranks with different data are refused"):
        assert all("ranks have different training rows" in results["refusal"] for results in ranks)


def test_two_torchrun_nodes(encoder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [tiny.run_python(*launch, f"--node-rank={node}", "-m", "tests.two_ranks", encoder, 2) for node in (0, 1)]
    for node in nodes:
        tiny.finish(node)
    assert_one_plan(saved_results())


@pytest.mark.parametrize("method", ["sabi", "rebalance"])
def test_ddp_spawn(method):
    module = two_ranks.spawned(method)
    assert_one_plan([torch.load(f"{method}-{rank}.pt") for rank in (0, 1)], [method])
    torch.testing.assert_close(torch.load(f"spawned/{method}.ckpt")["state_dict"], module.state_dict())
