"""Each fault here would show on a real card. The pretend one must show it too."""

import gc

import pytest
import torch

from paceline.models.engines import graphs

pytestmark = pytest.mark.pretend


def replaying(step):
    graph = graphs.Graph()
    for _ in range(graph.REAL_STEPS):
        graph.run(step)
    return lambda: graph.run(step)


def capture(step):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph


def test_tensors_report_the_device_through_views_gradients_and_copies():
    weight = torch.nn.Linear(2, 2).cuda().weight
    (weight[0] * 2).sum().backward()
    assert (weight.T.device.type, weight.grad.is_cuda, weight.cpu().device.type) == ("cuda", True, "cpu")


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.nn.Linear(2, 2)(x),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.cat([x.cpu(), x]),
    ],
)
def test_mixed_devices_raise(fault):
    with pytest.raises(RuntimeError, match="same device"):
        fault(torch.zeros(2, device="cuda"))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0, 2], device="cuda"),
        lambda x: x.copy_(torch.ones(2)),
    ],
)
def test_host_cannot_read_or_write_during_a_capture(fault):
    x = torch.zeros(2, device="cuda")
    fault(x)
    with pytest.raises(torch.AcceleratorError, match="stream is capturing"):
        capture(lambda: fault(x))


def test_capture_computes_nothing_and_a_replay_keeps_the_python_values_and_the_memory_that_it_saw():
    state = {"x": torch.zeros(2, device="cuda"), "rate": 1.0}
    first = state["x"]
    graph = capture(lambda: state["x"].add_(torch.ones_like(state["x"]) * state["rate"]))
    assert first.tolist() == [0, 0]
    state |= {"x": torch.zeros(2, device="cuda"), "rate": 5.0}
    graph.replay()
    assert (first.tolist(), state["x"].tolist()) == ([1, 1], [0, 0])
    del first
    with pytest.raises(torch.AcceleratorError, match="had been freed"):
        graph.replay()


def test_branch_must_fork_from_the_capture_and_join_it():
    x, branch = torch.zeros(2, device="cuda"), torch.cuda.Stream()

    def step(fork):
        if fork:
            branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            x.add_(1)

    with pytest.raises(torch.AcceleratorError, match="not part of the capture"):
        capture(lambda: step(False))
    with pytest.raises(torch.AcceleratorError, match="unjoined"):
        capture(lambda: step(True))


@pytest.mark.triton
def test_kernel_refuses_a_tensor_on_the_host():
    from paceline.models.engines.fused import pooling

    with pytest.raises(ValueError, match="cpu tensor"):
        pooling.forward(torch.ones(1, dtype=torch.int32), torch.ones(1, 1, 2, 2, 16, device="cuda"))


@pytest.mark.parametrize("guarded", [True, False])
def test_destroying_a_graph_frees_the_workspace_of_another_unless_each_has_its_own(guarded, monkeypatch):
    x, out = torch.ones(2, 2, device="cuda"), torch.zeros(2, 2, device="cuda")
    with monkeypatch.context() as patch:
        if not guarded:
            patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
        survivor, doomed = (replaying(lambda: out.add_(x @ x)) for _ in range(2))
    del doomed
    gc.collect()
    if guarded:
        survivor()
        assert out.tolist() == [[10, 10], [10, 10]]
    else:
        with pytest.raises(torch.AcceleratorError, match="had been freed"):
            survivor()
