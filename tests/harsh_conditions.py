"""Ways to make a small net meet what only large ones, or unlucky ones, usually do."""

from dataclasses import asdict, dataclass

from neuropil.backends.cpu.target import Target
from neuropil.compiler.thresholds import THRESHOLDS
from neuropil.ir.plan import Machine


def after_poisoning(model, action):
    """Runs twice, the second time on an arena full of NaN and of indices far out of range."""
    action()
    model._engine.device.arena.memory[:] = 0xFF
    return action()


@dataclass(frozen=True)
class MarkedMachine(Machine):
    """Compiled kernels are cached by machine and not by thresholds, so the machine carries them."""

    thresholds: str = ""


def use_machine(monkeypatch, describe):
    """For the models made from now on. `describe` takes the arguments of `Target.machine`."""

    def marked(*arguments):
        return MarkedMachine(**asdict(describe(*arguments)) | {"thresholds": repr(THRESHOLDS)})

    monkeypatch.setattr(Target, "machine", marked)


def set_thresholds(monkeypatch, **values):
    """For the models made from now on. They share no kernel with those of other thresholds."""
    use_machine(monkeypatch, Target.machine)
    for name, value in values.items():
        monkeypatch.setattr(THRESHOLDS, name, value)


def use_wide_vectors(monkeypatch):
    """Those of AVX-512, of which few rows take only a part."""
    use_machine(monkeypatch, lambda _, size, threads: Machine(64 // size, 32, size, threads))


def treat_small_nets_as_large(monkeypatch):
    """So that they are cut into blocks, chunks, legs, pieces, phases and panels too."""
    use_machine(monkeypatch, lambda _, size, threads: Machine(4, 16, size, threads, 256, 4096))
    set_thresholds(
        monkeypatch,
        chunk_terms=range(2, 9),
        chunk_cycles=0,
        task_cycles=10,
        piece_terms=2,
        much_work=8,
        leg_terms=3,
        product_leg_terms=5,
        pieces=3,
        parted_terms=2,
        panel_width=5,
        panel_height=3,
        gathered_elements=4,
        swept_table_elements=0,
        borrowed_bytes=8,
        part_cycles=10,
        shared_run_cycles=10,
    )
    take_leaps_wherever_they_fit(monkeypatch)


def use_winograd_wherever_it_fits(monkeypatch):
    """It rounds differently, so this does not suit nets whose values tie exactly."""
    set_thresholds(monkeypatch, winograd_least_gain=0)


def treat_short_kernels_as_long(monkeypatch):
    """So that LLVM compiles them in its quick mode."""
    set_thresholds(monkeypatch, long_text_lines=100)


def treat_short_runs_as_long(monkeypatch):
    """So that a few steps are run in stretches, and small tensors are summed inside their scans."""
    limits = {"long_run_bytes": 0, "recomputed_steps": 0, "most_recomputation": 100}
    stretches = {"shortest_stretch": 2, "fewest_stretches": 1}
    for name, value in (limits | stretches | {"sunk_elements": 1, "sunk_terms": 2}).items():
        monkeypatch.setattr(THRESHOLDS, name, value)  # no kernel depends on these


def use_events_wherever_they_fit(monkeypatch):
    """And share their edges among threads, prefetch them, and mark their flags."""
    least = ("event_neurons", "event_sources", "event_edges", "event_fan_in", "least_marks")
    set_thresholds(monkeypatch, part_edges=4, prefetched_elements=8, **dict.fromkeys(least, 0))
    set_thresholds(monkeypatch, marked_flags=64, walked_words=1)
    take_leaps_wherever_they_fit(monkeypatch)


def take_leaps_wherever_they_fit(monkeypatch):
    set_thresholds(monkeypatch, shortest_leap=1, longest_leap=5, part_neurons=1)
