import io
import re
import sys

import pytest

import harness
from lowtide._demo import chart, main, table, task
from lowtide._demo.contenders import CONTENDERS, DEFAULT, EXPANDABLE, LOWTIDE
from lowtide._demo.runs import Run, Sample
from lowtide._demo.terminal import Progress, Terminal

GIB = 1 << 30
DEMO = [sys.executable, "-m", "lowtide", "demo"]


class Screen(io.TextIOWrapper):
    def __init__(self, encoding="utf-8", tty=True):
        super().__init__(io.BytesIO(), encoding, newline="")
        self._tty = tty

    def isatty(self):
        return self._tty

    def shown(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("NO_COLOR", raising=False)


def run_of(contender, live, reserved):
    return Run(contender, [Sample(size * GIB, reserved * GIB, 0.01, 2.5) for size in live])


@pytest.mark.any_torch
def test_without_a_gpu_the_demo_compares_all_three_on_the_simulator():
    # The user's own allocator settings must not reach the contenders.
    variables = {"CUDA_VISIBLE_DEVICES": ""} if harness.has_driver() else {}
    variables |= {"LOWTIDE_CONF": "mode:off", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    output = harness.run([*DEMO, "--steps", "30"], simulate=False, env=variables, timeout=400).stdout

    assert "no usable GPU, so this runs on the simulated GPU" in output
    assert "meaningless" in output
    assert "Last loss" not in output
    assert "\x1b" not in output
    ratios = {}
    for contender in CONTENDERS:
        assert f"{contender.title}: 30/30" in output
        ratios[contender] = float(re.search(rf"^{contender.title} .* (\d+\.\d{{3}}) ", output, re.M)[1])
    assert 1 <= ratios[LOWTIDE] <= 1.05
    assert ratios[DEFAULT] > 1.3
    assert ratios[DEFAULT] > ratios[EXPANDABLE]


def fake_torch(folder, source):
    (folder / "torch.py").write_text(source)
    return harness.run(DEMO, simulate=False, check=False, cwd=folder)


def test_a_broken_pytorch_gets_one_line_with_the_fix(tmp_path):
    result = fake_torch(tmp_path, "raise ImportError('libtorch.so is missing')")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "libtorch.so is missing" in line
    assert "pip install torch" in line


CPU_TORCH = """
__version__ = "2.11.0+cpu"
class version: cuda = None
class cuda: is_available = bool
"""


def test_a_cpu_only_pytorch_is_named(tmp_path):
    result = fake_torch(tmp_path, CPU_TORCH)
    assert result.returncode == 1
    assert "2.11.0+cpu was built without CUDA" in result.stderr


def test_contenders_that_fail_are_reported_with_their_errors(tmp_path):
    result = fake_torch(tmp_path, CPU_TORCH.replace("None", "'13.0'"))
    assert result.returncode == 1
    assert "ImportError" in result.stdout
    assert result.stdout.count("did not finish") == len(CONTENDERS)
    assert "Peak" not in result.stdout


@pytest.mark.parametrize("steps", ["0", "-3", "many", "1.5"])
def test_a_bad_step_count_is_refused(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([f"--steps={steps}"])
    assert "a whole number of 1 or more" in capsys.readouterr().err


def test_the_batch_shrinks_to_fit_a_small_card():
    assert 1 == task.batch_for(0) < task.batch_for(4 * GIB) < task.batch_for(80 * GIB) == 32


@pytest.mark.parametrize("width", [24, 40, 60, 100])
@pytest.mark.parametrize("steps", [1, 7, 1000])
def test_table_and_chart_fit_the_width(width, steps):
    terminal = Terminal(Screen(), width)
    runs = [run_of(contender, [1] * steps, 12) for contender in CONTENDERS]
    lines = table.render(terminal, runs, simulated=False) + chart.render(terminal, runs)
    assert max(map(len, lines)) <= width
    assert sum("12.000" in line for line in lines) == len(runs)


def test_panels_share_a_scale_and_keep_a_one_step_peak():
    live = [1] * 500 + [4] + [1] * 500
    lines = chart.render(Terminal(Screen(), 40), [run_of(DEFAULT, live, 12), run_of(LOWTIDE, live, 4)])
    split = lines.index(LOWTIDE.title)
    first, second = (
        [line.split("|")[1] for line in part if "|" in line] for part in (lines[:split], lines[split:])
    )
    assert (len(first), len(second)) == (12, 4)
    assert first[-4:] == second
    assert [row.count("#") for row in second] == [1, 1, 1, len(second[0])]


@pytest.mark.parametrize(
    ("screen", "variables", "coloured", "plain_ascii"),
    [
        ({}, {}, True, False),
        ({}, {"NO_COLOR": "1"}, False, False),
        ({}, {"TERM": "dumb"}, False, False),
        ({"tty": False}, {}, False, False),
        ({"encoding": "ascii"}, {}, True, True),
        ({"encoding": "latin-1"}, {}, True, True),
    ],
)
def test_the_chart_suits_the_terminal(screen, variables, coloured, plain_ascii, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    terminal = Terminal.of(Screen(**screen))
    terminal.lines(chart.render(terminal, [run_of(DEFAULT, [1, 2], 3)]))
    shown = terminal.stream.shown()
    assert ("\x1b" in shown, shown.isascii()) == (coloured, plain_ascii)
    assert "?" not in shown


def progress_on(screen):
    progress = Progress(Terminal.of(screen), "Lowtide", 100)
    progress.note("compiling")
    for _ in range(100):
        progress.advance()
    progress.close()
    return screen.shown()


def test_progress_in_a_pipe_is_a_few_whole_lines():
    assert (
        progress_on(Screen(tty=False)) == "Lowtide: starting\ncompiling\nLowtide: 50/100\nLowtide: 100/100\n"
    )


def test_progress_on_a_terminal_redraws_one_line_below_other_output():
    note, bar = (line.rpartition("\r\x1b[K")[2] for line in progress_on(Screen()).split("\n")[:-1])
    assert note == "compiling"
    assert bar.endswith("█ 100/100")
