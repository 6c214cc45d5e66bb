"""Adversarial examples, stored losslessly so that anyone can verify them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gcdbench.attacks.losses import compute_adversarial_mask
from gcdbench.attacks.threat import ThreatModel
from gcdbench.data.images import ArrayImages, ImageSet, Indices
from gcdbench.defenses import Defense, NoDefense
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.scheduler import ImageResult
from gcdbench.engine.trial import Trial
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import open_evaluation_context
from gcdbench.runtime.modules import Network
from gcdbench.runtime.outputs import Outputs
from gcdbench.storage.atomic import write_atomic

TENSOR_NAMES = ("image", "goal", "clean", "adversarial", "scores")


@dataclass(frozen=True)
class Evidence:
    """The adversarial examples of one run.

    Attributes:
        threat: The threat model.
        targeted: Whether the attack was targeted.
        image: [N] indices of the images in the dataset.
        goal: [N] true labels, or the target classes of a targeted run.
        clean: [N,C,H,W] original images.
        adversarial: [N,C,H,W] adversarial examples.
        scores: [N,K] scores that were served for them.
    """

    threat: ThreatModel
    targeted: bool
    image: Tensor
    goal: Tensor
    clean: Tensor
    adversarial: Tensor
    scores: Tensor

    @classmethod
    def from_results(cls, trial: Trial, images: ImageSet, successes: list[ImageResult]) -> Self:
        rows = [result.row for result in successes]
        image_indices = torch.tensor([row.image for row in rows], dtype=torch.long)
        goals = torch.tensor([row.label if row.target is None else row.target for row in rows])
        clean_images = images.load(image_indices.numpy() if rows else np.arange(1))[: len(rows)]
        examples = [result.example for result in successes if result.example]
        adversarial_images = (
            torch.stack([example.point for example in examples]) if rows else clean_images.clone()
        )
        scores = (
            torch.stack([example.scores for example in examples]) if rows else torch.empty(0, 0)
        )
        return cls(
            trial.attack.threat,
            trial.targeted,
            image_indices,
            goals.long(),
            clean_images,
            adversarial_images,
            scores,
        )

    def save(self, path: str | Path) -> None:
        """Write the examples to a safetensors file.

        Args:
            path: The file to create or replace.
        """
        tensors = {name: getattr(self, name).contiguous() for name in TENSOR_NAMES}
        run_metadata = {"threat": asdict(self.threat), "targeted": self.targeted}
        write_atomic(Path(path), save(tensors, {"run": json.dumps(run_metadata)}))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read saved adversarial examples.

        Args:
            path: A file that `save` wrote, or the `adversarial` directory of a stored run.

        Returns:
            The examples of all files.

        Raises:
            InputError: If `path` holds no saved examples.
        """
        path = Path(path)
        tensors_by_file: list[dict[str, Any]] = []
        for file_path in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
            try:
                with safe_open(file_path, "pt") as tensor_file:
                    run_metadata = json.loads(tensor_file.metadata()["run"])
                    tensors_by_file.append(
                        {name: tensor_file.get_tensor(name) for name in TENSOR_NAMES}
                    )
            except (OSError, SafetensorError, KeyError, TypeError) as error:
                raise InputError(f"{file_path} holds no saved adversarial images.") from error
        if not tensors_by_file:
            raise InputError(f"{path} holds no saved adversarial images.")
        tensors = {
            name: torch.cat([file_tensors[name] for file_tensors in tensors_by_file])
            for name in TENSOR_NAMES
        }
        return cls(ThreatModel(**run_metadata["threat"]), run_metadata["targeted"], **tensors)

    def check(
        self,
        model: Network,
        defense: Defense | None = None,
        *,
        draws: int = 100,
        seed: int = 0,
        outputs: Outputs | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
    ) -> pd.DataFrame:
        """Verify the examples against a model. A stateful defense's gates are not applied.

        Args:
            model: A module or function that maps [N,C,H,W] in [0,1] to outputs [N,K].
            defense: The defense in front of `model`, if any.
            draws: The number of samples for each example if the defense or the model is random.
            seed: The seed of the defense's noise.
            outputs: What `model` returns, if not logits.
            device: Where the model runs; by default where its weights are.
            batch_size: The maximum number of images in one call of the model.

        Returns:
            One row for each example: the `image` index, its `distance` from the clean image,
            whether it is `in_threat_set`, and `fooled_share`, the fraction of adversarial samples.

        Raises:
            InputError: If `draws` is below 1, or the defense does not apply to the model.
        """
        if draws < 1:
            raise InputError(f"draws={draws}: it must be at least 1.")
        defense = defense or NoDefense()
        success_rates = []
        if len(self.image):
            images = ArrayImages(self.adversarial, self.goal)
            with open_evaluation_context(model, images, outputs, device, batch_size) as context:
                defense.check(context.model)
                for example_indices in context.iterate_batches(len(images)):
                    success_rates += self._estimate_success_rates(
                        context.model, defense, example_indices, draws, seed
                    )
        return pd.DataFrame(
            {
                "image": self.image.numpy(),
                "distance": self.threat.distance(self.clean, self.adversarial).numpy(),
                "in_threat_set": self.threat.contains(self.clean, self.adversarial).numpy(),
                "fooled_share": success_rates,
            }
        )

    def _estimate_success_rates(
        self,
        model: Classifier,
        defense: Defense,
        example_indices: Indices,
        draw_count: int,
        seed: int,
    ) -> list[float]:
        rng = Streams.from_seed(
            seed, StreamId.CLEAN, self.image[example_indices].tolist(), model.device
        )
        pipeline = DefensePipeline(defense, model)
        draw_count = draw_count if pipeline.is_random else 1
        with model.use_single_image_batches():
            prepared_inputs = pipeline.prepare(self.adversarial[example_indices].to(model.device))
            adversarial_counts = torch.zeros(len(example_indices), dtype=torch.float64)
            for _ in range(draw_count):
                scores = pipeline.sample_scores(prepared_inputs, rng).cpu()
                is_misclassified = compute_adversarial_mask(
                    scores.argmax(1), self.goal[example_indices], self.targeted
                )
                adversarial_counts += is_misclassified & ~scores[:, 0].isnan()
        return (adversarial_counts / draw_count).tolist()
