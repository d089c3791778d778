"""What each holder keeps from before the failing pass, other than the running models."""

from collections.abc import Iterator

from lowtide._analysis.causes import work
from lowtide._analysis.causes.part import Part, Proof
from lowtide._analysis.oom_context import MOST, OomContext
from lowtide._base.text import counted, format_bytes
from lowtide._types.snapshot import Group, Holding

_FEWEST_BIRTHS = 3  # Two may be this iteration's result and the last one's.
_CALLS_KEPT = 2  # by each thread's variables: this call's and the last one's
_SMALL_GAIN = 1.5  # A tensor that grows by more at once is another tensor.
_ROUNDING = 512  # of a block's size


def parts(oom: OomContext) -> Iterator[Part]:
    for group in oom.snapshot.groups:
        if not (held := group.holding) or group.kind == "parameters":
            continue
        # Each thread that is in the model has its own variables, and may be in another model next.
        is_a_threads = oom.threads > 1 and not held.role and held.births <= _CALLS_KEPT * oom.threads
        if group.bytes >= oom.noticeable and not is_a_threads:
            kept = _Kept(oom, group, held)
            yield kept.as_growth() or kept.as_own_work() or kept.as_leftover()


class _Kept:
    def __init__(self, oom: OomContext, group: Group, held: Holding) -> None:
        self.oom, self.group, self.held = oom, group, held
        self.is_large, self.is_dominant = group.bytes >= oom.large, group.bytes >= oom.dominant
        self.is_here = group.site.line == oom.snapshot.site.line
        self.is_copied = group.blocks == 1 and 0 <= group.bytes - oom.failure.requested < _ROUNDING
        self.has_graphs = "detach" in held.fix or (not held.fix and group.phase == "forward")
        # The graphs of a policy, an unrolled cell or a triplet's views all wait for one backward pass.
        trains = oom.now.is_training and oom.snapshot.has_optimizer
        self.is_waiting = self.has_graphs and held.is_of_this_step and trains

    def part(self, cause: str, what: str, proof: Proof = Proof.CHANGE, topic: str = "") -> Part:
        group, held = self.group, self.held
        # What a running line is still building has no name yet, so it would pass for a library's.
        what += f", held by {held.holder}" if held.fix or not self.is_here else ""
        what += f", allocated at {group.site.short}" if group.site.short else ""
        return Part(cause, group.bytes, proof, f"{format_bytes(group.bytes)} {what}.", [group], topic)

    def as_growth(self) -> Part | None:
        group, held, failure = self.group, self.held, self.oom.failure
        if held.role in ("TRACEBACK", "LAST_ERROR"):
            return self.part("exception", "is left of an earlier attempt")
        # `torch.cat` makes each anew, a little larger.
        is_remade = self.is_here and 1 < failure.requested / group.largest < _SMALL_GAIN
        is_remade &= group.blocks == 1 or (
            group.blocks * group.largest < _SMALL_GAIN * group.bytes and not self.has_graphs
        )
        if held.is_cache or (is_remade and failure.phase == group.phase == "forward"):
            return self.part("input", "has grown with each call, as a key/value cache does", topic="cache")
        if held.births >= _FEWEST_BIRTHS and (held.bytes_per_step or held.is_still_growing):
            topic = "waiting" if self.is_waiting else "" if held.fix else "hoard"
            return self.part("leak", f"has piled up over {counted(held.births, 'iteration')}", topic=topic)
        if held.bytes_per_step:
            return self.part("leak", f"has grown by {format_bytes(held.bytes_per_step)} a step")
        is_joined = is_remade and group.blocks == 1
        return self.part("leak", "is made anew and larger in each iteration") if is_joined else None

    def as_own_work(self) -> Part | None:
        """It is older than the pass, or there is no pass, but it belongs with what has failed."""
        oom, group, held = self.oom, self.group, self.held
        if held.role == "CYCLE":
            return None
        last = max(oom.fitted, key=lambda each: each.ended, default=None)
        awaits_backward = self.has_graphs and last and last.has_gradients and not last.has_backward
        if awaits_backward and self.is_waiting:
            return self.part("input", "is the graphs of this step's earlier calls", Proof.SIZE, "calls")
        if awaits_backward and work.needs_no_gradients(oom):
            return self.part("gradients_on", "is the last call's graph, which no backward pass has used")
        if self.is_here and oom.is_copying and not held.is_users:
            return self.part("request", "is a deep copy that the failing line is making", topic="copy")
        if group.kind != "kept":
            return None
        is_added_to = self.is_here and held.is_still_growing and group.blocks >= _FEWEST_BIRTHS
        if is_added_to and self.is_large and not self.has_graphs:
            what = f"is {group.blocks:,} tensors that the failing line is adding to"
            return self.part("leak", what, Proof.SIZE, "hoard")
        is_fresh = held.births == 1 and held.is_still_growing and group.blocks < _FEWEST_BIRTHS
        if is_fresh and self.is_dominant and not (oom.is_in_pass or oom.snapshot.is_loading):
            what = "has just been made" + ", and is being copied" * self.is_copied
            found = self.part("request", what, Proof.SIZE, "fresh" * held.is_users)
            return found._replace(excess=group.bytes + oom.failure.requested)
        return None

    def as_leftover(self) -> Part:
        oom, group, held = self.oom, self.group, self.held
        is_model, is_loading = group.kind == "idle_weights", oom.snapshot.is_loading
        if is_model and held.has_run:
            # In the first step, a teacher looks like an encoder whose work is done.
            proof = Proof.CHANGE if oom.alike or held.has_trained or is_loading else Proof.SIZE
            what = "is a model that has not run since the latest one began"
            return self.part("leftover", what, proof, "idle")
        if is_model and is_loading:
            return self.part("leftover", "is a model like the one that is loading", topic="idle")
        if self.is_copied and self.is_dominant:
            return self.part("leftover", "is being copied whole")._replace(excess=2 * group.bytes)
        what = "is a model that has never been called" if is_model else "is left from earlier"
        found = self.part("leftover", what, Proof.ASIDE, "idle" * is_model)
        if baseline := oom.baseline:
            # A loop's variables always hold the last step's results, so only the floor's gain counts.
            gained = min(held.new, oom.floor - baseline.at_start.total + baseline.input_bytes)
            if gained > MOST * group.bytes:
                return found._replace(excess=gained, proof=Proof.CHANGE)
        if oom.alike:
            return found
        if held.is_like_weights and self.is_large and not is_model:
            return found._replace(proof=Proof.CHANGE)
        return found._replace(proof=Proof.SIZE) if self.is_dominant else found
