"""Interrupting a cell, in a real kernel."""

import pytest

import onward

from processes import PATIENCE, clean_environment

START = "import time, onward\nrun = onward.start(dir='run')\nseen = []\nrun.track(seen=seen)"
LOOP = """
for step in run.steps(steps=8):
    if step.index == wait_at:
        print("waiting", flush=True)
        while not run._parts.signals.received:
            time.sleep(0.01)
    seen.append(step.index)
"""


@pytest.fixture
def cell(tmp_path):
    """Runs a cell, and interrupts it if it prints "waiting". Gives its output or its error."""
    manager = pytest.importorskip("jupyter_client").KernelManager(
        transport="ipc", ip="kernel", connection_file=str(tmp_path / "kernel.json")
    )
    manager.start_kernel(env=clean_environment(IPYTHONDIR=tmp_path / "ipython"), cwd=tmp_path)
    (client := manager.client()).start_channels()
    client.wait_for_ready(PATIENCE)

    def run(code):
        printed = []

        def see(message):
            printed.append(message["content"].get("text", ""))
            if "waiting" in printed[-1]:
                manager.interrupt_kernel()

        reply = client.execute_interactive(
            code, output_hook=see, timeout=PATIENCE, stop_on_error=False
        )["content"]
        return reply["ename"] if reply["status"] == "error" else "".join(printed)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_an_interrupted_loop_goes_on_and_later_cells_can_be_interrupted(cell):
    cell(START)
    assert cell(f"wait_at = 2{LOOP}") == "Suspended"
    assert onward.open_run("run").checkpoints == [3]
    for _ in range(2):
        assert cell("print('waiting', flush=True)\ntime.sleep(100)") == "KeyboardInterrupt"
    assert cell(f"wait_at = 4{LOOP}") == "Suspended"
    assert "Resuming run at step 5" in cell(START)
    assert cell(f"wait_at = 5{LOOP}") == "Suspended"
    assert "[0, 1, 2, 3, 4, 5, 6, 7]" in cell(f"{LOOP}run.close()\nprint(seen)")
    assert onward.open_run("run").status == "finished"
