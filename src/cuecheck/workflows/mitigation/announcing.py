"""What `mitigate` says before it trains."""

from collections.abc import Sequence

from cuecheck.core.text import counted
from cuecheck.workflows.mitigation.trainer import Trainer


def announce(
    trainer: Trainer, images: Sequence[str], remedies: Sequence[str], warnings: Sequence[str]
) -> None:
    run, start, schedule = trainer.run, trainer.start, trainer.start.schedule
    layers = "all layers" if schedule.layers == "all" else "the head"
    batch = min(schedule.batch_size, len(start.train))
    lines = {
        "Model": [
            f"{start.model.source}, {counted(start.model.outputs, 'output')}",
            *start.model.notes,
            *start.notes,
        ],
        "Input": [start.model.spec.describe()],
        "Images": images,
        "Training": [
            f"{layers}, {counted(schedule.steps, 'step')} of {batch}, "
            f"{schedule.optimiser} at {schedule.learning_rate:g}, on {run.device}; "
            f"{counted(trainer.plan.train.seeds, 'seed')}",
            *(["Each class is drawn equally often."] if schedule.balance else []),
        ],
        "Remedies": [", ".join(remedies)],
    }
    for title, texts in lines.items():
        for number, text in enumerate(texts):
            run.progress.say(f"{'' if number else title:<11}{text}")
    for warning in warnings:
        run.progress.warn(warning)
