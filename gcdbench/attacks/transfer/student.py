"""Distills a student model from the responses to unlabelled images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.attacks.transfer.transfer import warp_images
from gcdbench.data.images import ImageSet
from gcdbench.runtime.modules import copy_model, prepare_for_inference

BATCH_SIZE = 32
MAX_LEARNING_RATE, WEIGHT_DECAY = 4e-4, 0.05
RIDGE_PENALTY = 0.5
"""Per image, as a fraction of the mean variance of the features."""
TARGET_STD, TEMPERATURE = 4.0, 3.0
MAX_SHIFT = 3 / 32
ZERO_SCORE_GAP = 8.0
"""A class with a score of 0 is assumed to be at least this far below the top log score."""


class Student(nn.Module):
    """A linear head on a copy of `backbone`, which maps [N,3,H,W] images to [N,F] features."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = copy_model(backbone).eval().to("cpu", torch.float32)
        self.head: nn.Module = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images.expand(-1, 3, -1, -1)))


@torch.inference_mode(False)
@torch.enable_grad()
def train_student(
    public_model: nn.Module, images: ImageSet, scores: Tensor, epoch_count: int, seed: int
) -> nn.Module:
    """Fine-tune a copy of `public_model` to predict the served scores.

    Args:
        public_model: Maps [N,3,H,W] images in [0,1] to [N,F] features.
        images: The M images that were answered. Their labels are not read.
        scores: [M,K] their served probabilities, on the device on which to train.
        epoch_count: The number of passes over the images, after a ridge regression of the head.
        seed: Seeds the order of the images and their augmentations.

    Returns:
        A frozen model from [N,C,H,W] images to [N,K] logits, where C is 1 or 3.
    """
    device, targets = scores.device, compute_target_logits(scores)
    student = Student(public_model).to(device)
    with torch.no_grad():
        batches = torch.arange(len(images)).split(BATCH_SIZE)
        features = torch.cat([student(images.load(rows.numpy()).to(device)) for rows in batches])
    batch_count = -(-len(images) // BATCH_SIZE)
    # Dropout in the public model draws from the global generators.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        student.head = fit_linear_head(features, targets)
        student.train().requires_grad_()
        optimizer = torch.optim.AdamW(student.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, MAX_LEARNING_RATE, total_steps=epoch_count * batch_count
        )
        for _ in range(epoch_count):
            for rows in torch.randperm(len(images)).tensor_split(batch_count):
                logits = student(_augment_images(images.load(rows.numpy())).to(device))
                _compute_loss(logits.float(), targets[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
    return prepare_for_inference(student)


def compute_target_logits(scores: Tensor) -> Tensor:
    """Return centered log scores [M,K] of a fixed scale. A label or a top-k answer has zeros."""
    log_scores = scores.log()
    min_log_scores = log_scores.nan_to_num(neginf=0).amin(1, keepdim=True)
    floors = torch.minimum(min_log_scores - 1, log_scores.amax(1, keepdim=True) - ZERO_SCORE_GAP)
    logits = torch.maximum(log_scores, floors)
    logits = logits - logits.mean(1, keepdim=True)
    return (TARGET_STD * logits / logits.std().clamp_min(1e-12)).float()


def fit_linear_head(features: Tensor, targets: Tensor) -> nn.Linear:
    """Fit [M,K] `targets` to [M,F] `features` by ridge regression."""
    centered_features = features - features.mean(0)
    gram_matrix = centered_features.T @ centered_features
    gram_matrix.diagonal().add_(RIDGE_PENALTY * gram_matrix.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(gram_matrix, centered_features.T @ targets)
    head = nn.Linear(*weight.shape)
    head.weight = nn.Parameter(weight.T.contiguous())
    head.bias = nn.Parameter(targets.mean(0) - features.mean(0) @ weight)
    return head


def _compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    cross_entropy = F.cross_entropy(logits / TEMPERATURE, (targets / TEMPERATURE).softmax(1))
    return F.mse_loss(logits, targets) / TARGET_STD**2 + cross_entropy


def _augment_images(images: Tensor) -> Tensor:
    """Shift each image by whole pixels, and flip it with probability 1/2."""
    sizes = torch.tensor([[images.shape[3]], [images.shape[2]]])
    shifts = ((2 * torch.rand(len(images), 2, 1) - 1) * MAX_SHIFT * sizes).round()
    warps = torch.cat([torch.eye(2).expand(len(images), 2, 2), 2 * shifts / sizes], 2)
    warps[:, 0] *= 2 * torch.randint(2, (len(images), 1)) - 1
    return warp_images(images, warps)
