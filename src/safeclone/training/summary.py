"""What a training run has to say about itself."""

from typing import TYPE_CHECKING, Any

from safeclone import seeds
from safeclone.methods import diagnose
from safeclone.safety import PredictiveFilter
from safeclone.training.state import Buffer, TrainState, take

if TYPE_CHECKING:
    from safeclone.training.trainer import Trainer

SAMPLE = 256


def summarise(trainer: "Trainer", state: TrainState) -> dict[str, Any]:
    """Plain data. Until training is done it is only the history, which costs nothing."""
    records = state.records
    history = [{"round": index, **record._asdict()} for index, record in enumerate(records, 1)]
    if not trainer.done(state):
        return {"stopped": "Not finished.", "notes": [], "history": history}
    kept = records[int(state.best_round) - 1]
    passed = kept.validation_episodes and not kept.validation_violating
    outcome = f"{kept.validation_violating} of {kept.validation_episodes:,} validation episodes"
    reason = "Failures stopped" if passed else "The budget ended"
    summary = {
        "stopped": f"{reason} after {len(records)} rounds. The policy of round "
        f"{int(state.best_round)} is kept, and violates in {outcome}.",
        "notes": _notes(trainer),
        "history": history,
        "labels": int(state.labelled.size),
        "failed_labels": sum(record.failed_labels for record in records),
        "corrected_labels": sum(record.corrected_labels for record in records),
        "safety_states": int(state.guarded.size),
        "gradient_steps": int(state.method.gradient_steps),
    }
    if trainer.recovered:
        summary["recoverable_starts"], summary["recoverable_range"] = trainer.recovered
    if trainer.settings.method == "primal-dual":
        summary["final_weight"] = trainer.settings.safety_weight + float(state.method.multiplier)
    if state.guarded.size:
        rng = seeds.stream("diagnostics")

        def sample(buffer: Buffer) -> Any:
            return take(buffer.rows, rng.integers(int(buffer.size), size=SAMPLE))

        summary["diagnostics"] = diagnose(
            trainer.problem,
            state.best,
            sample(state.labelled),
            sample(state.guarded),
            safety_weight=trainer.settings.safety_weight,
        )
        if isinstance(sets := trainer.filter(state), PredictiveFilter):
            summary["false_safe_rate"] = sets.false_safe_rate(rng, SAMPLE)
    return summary


def _notes(trainer: "Trainer") -> list[str]:
    task, notes = trainer.task, list(trainer.task.notes)
    if trainer.recovered and not (task.terminal or task.project):
        notes.append(
            f"The task has no terminal constraint, so a safe action is one from which the backup "
            f"stays safe for {task.horizon} steps. Nothing is known beyond that."
        )
    if trainer.recovered and trainer.recovered[0] < 1:
        notes.append(
            f"{1 - trainer.recovered[0]:.1%} of the starts are not known to be recoverable."
        )
    if trainer.coverage:
        if trainer.expert:
            elsewhere = "Elsewhere the expert gave the labels."
        elif trainer.teacher:
            elsewhere = "Elsewhere the policy follows a backup, and no expert was used."
        else:
            elsewhere = "With no model and no backup, nothing guides the policy elsewhere."
        notes.append(f"{trainer.coverage.describe()} {elsewhere}")
    return notes
