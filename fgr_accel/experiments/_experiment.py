"""The stages of the training recipe: load, train, calibrate, score, save and report."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from fgr_accel._core.files import atomic, write_json
from fgr_accel.experiments._checks import check_domains, check_optimizer
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._folder import RunFolder, decided_by_main, exclusive
from fgr_accel.experiments._identity import device_name, hardware
from fgr_accel.experiments._loop import TrainedModel, train_best
from fgr_accel.experiments._methods import method_info
from fgr_accel.experiments._results import reliability_figure, results_table
from fgr_accel.experiments._scoring import FEWEST_TO_JUDGE
from fgr_accel.experiments._task import Scores
from fgr_accel.experiments._tasks import new_accelerator, task_class
from fgr_accel.hub import push_to_hub
from fgr_accel.hub._remote import check_push

Run = tuple[str, int]  # a method and a seed


class Experiment:
    """A config's data, model and run folder, with one method for each stage of the recipe.

    Creating it loads the data and the model, and refuses bad settings before anything is written. The `with` block
    claims the run folder. Under a launcher, every process must call each stage:

        with Experiment(config) as experiment:
            for method, seed in experiment.unfinished():
                trained = experiment.train(method, seed)
                calibrators = experiment.calibrate(trained)
                scores = experiment.score(trained, calibrators)
                experiment.save(trained, calibrators, scores)
            experiment.report()

    A run folder that was made with other settings, data, starting weights or process count is refused; data is
    compared by its labels and a sample of its images. More methods and seeds can be added to it, and `workers` can
    change. Commands with the same settings can share it at once: each run is made by one of them.

    After an edit to the module of your own loss, that method is trained again, beside its earlier run. An edit to a
    calibrator's module counts as a changed setting. Modules that yours imports are not watched.

    Args:
        config: The settings. It is not changed.

    Attributes:
        config: A copy of the settings, with nothing left to a default.
        accelerator: The `Accelerator`.
        path: The run folder.
    """

    _sweep: Path | None = None

    def __init__(self, config: Config) -> None:
        if config.push_to_hub is not None:
            check_push(config.push_to_hub, None, private=not config.public)
        _check_trackers(config.trackers)
        kind = task_class(config.data, config.cache_features)
        if self._sweep is None and not kind.takes_images:
            raise ValueError(f"{config.data} is not image classification. Run it with recipes/reproduce.py.")
        self.accelerator = new_accelerator(config)
        # All processes load at once, and wait for a download at its file lock. A barrier would time out.
        self._task = kind(config, self.accelerator)
        self.config = self._task.config
        check_optimizer(self.config)
        check_domains(self._task)
        self._task.prepare_for_training()
        self._folder = RunFolder(self._task, self._sweep)
        self.path = self._folder.path
        self._held: ExitStack | None = None
        self._started = False
        self._scoring_began = 0.0

    def __enter__(self) -> Self:
        """Claim the run folder, say what is in the data, and start the trackers."""
        task, accelerator = self._task, self.accelerator
        with ExitStack() as held:
            decided_by_main(accelerator, lambda: self._folder.claim(held))
            task.say(f"{task.describe()}\nRun folder: {self.path}")
            accelerator.project_configuration.set_directories(str(self.path))
            accelerator.log_with = filter_trackers(self.config.trackers, str(self.path))
            accelerator.init_trackers("fgr-accel", {key: str(value) for key, value in self.config})
            self._held = held.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Give the folder back, and finish the trackers."""
        self._require_block().close()
        self._held, self._started = None, False
        self._task.release()
        if error_type is None:
            self._finish()

    def unfinished(self) -> Iterator[Run]:
        """Go through the runs that have no results yet. One that another command is working on is waited for.

        Returns:
            An iterator over the config's pairs of a method's name and a seed.
        """
        self._task.say(self._describe_plan())
        return self._require_block().enter_context(closing(self._unfinished(self._runs())))

    def train(self, method: str, seed: int) -> TrainedModel:
        """Train a model, going on from any stored epochs. A method with a γ is trained once for each candidate.

        Args:
            method: The name of a training method, as in `Config.method`.
            seed: Seeds the weights, the order of the images and the augmentation.

        Returns:
            A dataclass with the trained `model`, its `method` and `seed`, and a `record` of its validation metrics.
        """
        self._require_block()
        if not self._started:
            self._task.start(self._folder.shared)
            self._started = True
        trained = train_best(self._folder, method_info(method), seed)
        self._scoring_began = time.perf_counter()
        return trained

    def calibrate(self, trained: TrainedModel) -> dict[str, Any]:
        """Fit calibrators on the validation split.

        Args:
            trained: The result of `train`.

        Returns:
            Fitted calibrators by name: "temperature", the config's `calibrator`, and those in its `compare` that are
            not fitted for each test set. Add your own to have it scored too.
        """
        with warnings.catch_warnings():
            if self._sweep is None and len(self._task.validation) + len(self._task.test) >= FEWEST_TO_JUDGE:
                warnings.filterwarnings("ignore", "The accuracy of .* is near chance")  # `report` judges that
            return self._task.calibrate(trained.model, trained.seed)

    def score(self, trained: TrainedModel, calibrators: Mapping[str, Any]) -> Scores:
        """Score the model on the clean and the shifted test images, as it is and after each post-hoc method.

        Args:
            trained: The result of `train`.
            calibrators: The result of `calibrate`.

        Returns:
            A dataclass with `metrics` as results.json holds them, such as `metrics["test"]["clean"]["ece"]`, and with
            the `predictions` named "validation", "test" and "calibrated".
        """
        return self._task.score(trained.model, calibrators, trained.seed)

    def save(self, trained: TrainedModel, calibrators: Mapping[str, Any], scores: Scores) -> Path:
        """Write the predictions, the calibrated checkpoint, and last results.json, which marks the run as finished.

        A model that did no better than chance gets no checkpoint.

        Args:
            trained: The result of `train`.
            calibrators: The result of `calibrate`. The checkpoint gets the one that the config's `calibrator` names.
            scores: The result of `score`.

        Returns:
            The run's own folder inside the run folder.
        """
        self._require_block()
        accelerator, folder = self.accelerator, self._folder.run(trained.method, trained.seed)
        if accelerator.is_main_process:
            results = {"method": trained.method, "seed": trained.seed, **trained.record, **scores.metrics}
            for name in scores.predictions.keys() & {"validation", "test"}:
                scores.predictions[name].save(folder / f"{name}.safetensors")
            if self.config.save_checkpoint and (self._sweep is not None or not results.get("at_chance")):
                self._task.save(trained.model, calibrators, scores, folder / "checkpoint")
            results["scoring_seconds"] = time.perf_counter() - self._scoring_began
            results |= {"device": device_name(accelerator.device), "hardware": hardware(accelerator)}
            write_json(folder / "results.json", "results", results)
        accelerator.wait_for_everyone()
        return folder

    def report(self) -> None:
        """Print the table of the config's finished runs, write their results and diagram, and push if it says so.

        Raises:
            ValueError: After the table, if a run did no better than chance on 40 or more held-out images.
        """
        if not self.accelerator.is_main_process:
            return
        stored = {run: self._folder.results(*run) for run in self._runs()}
        finished = {run: results for run, results in stored.items() if results is not None}
        if not finished:
            raise ValueError(f"No run in {self.path} is finished, so there is nothing to report. Call save() first.")
        runs = list(finished.values())
        write_json(self.path / "results.json", "results", {"config": self.config.model_dump(), "runs": runs})
        first_seeds: dict[str, Path] = {}
        for method, seed in finished:
            first_seeds.setdefault(method, self._folder.run(method, seed))
        with atomic(self.path / "reliability.png") as scratch:
            reliability_figure(first_seeds, self._task.corruptions).savefig(scratch, dpi=130)
        noise = "± is the standard deviation over seeds."
        if len(set(self.config.seed)) == 1:
            noise = "Brackets are 95% intervals over the test images. Another seed can move a result by more."
        if (fewest := min(len(self._task.validation), len(self._task.test))) < 200:
            noise += f" With only {fewest} held-out images, the ECE and the fitted temperature are imprecise."
        self._task.say(f"\n{results_table(runs)}\n\n{noise}")
        if failed := [self._folder.run(*run).name for run, results in finished.items() if results.get("at_chance")]:
            raise ValueError(
                f"{', '.join(failed)} did no better than chance on held-out images, and so has no checkpoint. Train "
                f"again in another --output, with a lower --lr than {self.config.lr:g} if the loss rose, or else with "
                f"a higher one or more --epochs. Check the labels too. The logs and results are in {self.path}"
            )
        self._task.say(f"Results, diagram, predictions and checkpoints are in {self.path}")
        if self.config.push_to_hub is not None:
            (folder,) = first_seeds.values()
            self._task.say(push_to_hub(folder / "checkpoint", self.config.push_to_hub, private=not self.config.public))

    def _describe_plan(self) -> str:
        runs, config = self._runs(), self.config
        most = sum(len(set(config.gamma)) if method_info(method).searches_gamma else 1 for method, _ in runs)
        plan = f"Plan: {len(runs)} run(s) of {config.epochs} epochs"
        return plan if most == len(runs) else f"{plan}, which take up to {most} trainings to choose --gamma"

    def _runs(self) -> list[Run]:
        return list(dict.fromkeys((method, seed) for seed in self.config.seed for method in self.config.method))

    def _unfinished(self, runs: Iterable[Run]) -> Any:
        for run in runs:
            folder = self._folder.run(*run)
            with exclusive(folder, self.accelerator):
                if decided_by_main(self.accelerator, (folder / "results.json").exists):
                    self._task.say(f"{folder.name} is finished already; its stored results are shown")
                else:
                    yield run

    def _complete(self, runs: Iterable[Run]) -> None:
        for method, seed in runs:
            trained = self.train(method, seed)
            calibrators = self.calibrate(trained)
            self.save(trained, calibrators, self.score(trained, calibrators))

    def _require_block(self) -> ExitStack:
        if self._held is None:
            raise RuntimeError("The run folder is not claimed. Use `with Experiment(config) as experiment:`.")
        return self._held

    def _finish(self) -> None:
        self.accelerator.end_training()


class SweepExperiment(Experiment):
    """One variant of a sweep. It shares its trainings with the other variants in the folder `sweep`."""

    def __init__(self, config: Config, sweep: Path) -> None:
        self._sweep = sweep
        super().__init__(config)
        if bool(self._task.unseen) == bool(self.config.shifts):
            raise ValueError(
                "A table is either of unseen domains or of corruptions. Leave out --shifts, or use eval_shift.py."
            )

    def results(self, method: str, seed: int) -> dict[str, Any] | None:
        return self._folder.results(method, seed)

    def complete(self, runs: Iterable[Run]) -> None:
        """Take those of `runs` that are not finished through all the stages."""
        if waiting := [run for run in runs if self.results(*run) is None]:
            with self, closing(self._unfinished(waiting)) as unfinished:
                self._complete(unfinished)

    def _finish(self) -> None:
        for tracker in self.accelerator.trackers:  # `end_training` would also close the processes' group
            tracker.finish()


def run_experiment(config: Config) -> Path:
    """Take every method and seed through all the stages of `Experiment`, and print the table.

    Args:
        config: The settings. Work that is finished in their run folder is not done again.

    Returns:
        The run folder.
    """
    with Experiment(config) as experiment:
        experiment._complete(experiment.unfinished())
        experiment.report()
    return experiment.path


def _check_trackers(names: Iterable[str]) -> None:
    available = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise ValueError(f"There is no tracker {name!r}. Choose from {list(LOGGER_TYPE_TO_CLASS)}.")
        if name not in available:
            raise ValueError(f"The tracker {name!r} is not installed. Run: pip install {name}")
