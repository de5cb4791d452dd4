"""Generated datasets in nnU-Net's preprocessed form, and real trainers over them."""

import json
import os
from pathlib import Path

import numpy as np
import torch

NAME = "Dataset900_Generated"
LABELS = {"background": 0, "body": 1, "organ": 2, "lesion": 3}
REGIONS = {"background": 0, "all": [1, 2, 3], "organ": [2, 3], "lesion": 3}
# nnU-Net imports timm when it looks for a trainer. Only its transformers use it.
STAND_INS = Path(__file__).with_name("stand_ins")


def environment(root):
    folders = {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}
    return {**folders, "nnUNet_compile": "f", "nnUNet_wandb_enabled": "0"}


def configuration(patch_size, batch_size=2, stages=3, **changes):
    rank = len(patch_size)
    network = {
        "n_stages": stages,
        "features_per_stage": [4] * stages,
        "conv_op": f"torch.nn.modules.conv.Conv{rank}d",
        "kernel_sizes": [[3] * rank] * stages,
        "strides": [[1] * rank] + [[2] * rank] * (stages - 1),
        "n_conv_per_stage": [1] * stages,
        "n_conv_per_stage_decoder": [1] * (stages - 1),
    }
    resampling = {"order": 1, "order_z": 0, "force_separate_z": None, "is_seg": False}
    return {
        "data_identifier": "cases",
        "batch_size": batch_size,
        "patch_size": list(patch_size),
        "spacing": [1.0] * rank,
        "use_mask_for_norm": [False],
        "batch_dice": True,
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": resampling,
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": network,
            "_kw_requires_import": ["conv_op"],
        },
        **changes,
    }


def case(extent, seed, ignore_label=None):
    """A body that fills the volume, but for a corner outside the nonzero mask, with two blobs."""
    rng = np.random.default_rng(seed)
    axes = np.meshgrid(*(np.linspace(0, 1, n) for n in extent), indexing="ij", sparse=True)
    seg = np.where(sum(axes) < 0.5, -1, 1).astype(np.int8)
    for label, radius in ((2, 0.3), (3, 0.15)):
        centre = rng.uniform(0.3, 0.9, 3)
        seg[sum((axis - at) ** 2 for axis, at in zip(axes, centre, strict=True)) < radius**2] = (
            label
        )
    data = (seg + axes[0] + 2 * axes[1] - axes[2] + rng.normal(0, 0.3, extent)) * (seg >= 0)
    if ignore_label:
        seg[:, : extent[1] // 2] = ignore_label
    return data.astype(np.float32)[np.newaxis], seg[np.newaxis]


def write(root, configurations, extents, regions=False, ignore=False, ending="b2nd"):
    """The first case is for validation, and the others are for training."""
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.training.dataloading.nnunet_dataset import file_ending_dataset_mapping

    base, keys = root / "preprocessed" / NAME, [f"case{n}" for n in range(len(extents))]
    (base / "cases").mkdir(parents=True)
    classes = [(1, 2, 3), (2, 3), 3] if regions else [1, 2, 3]
    for number, (key, extent) in enumerate(zip(keys, extents, strict=True)):
        data, seg = case(extent, number, 4 if ignore else None)
        wanted = classes + [(-1, 0, 1, 2, 3)] * ignore
        properties = {
            "class_locations": DefaultPreprocessor._sample_foreground_locations(seg, wanted)
        }
        sizes = {}
        if ending == "b2nd":  # As nnU-Net's preprocessor chooses them.
            from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params

            patch_size = next(iter(configurations.values()))["patch_size"]
            for suffix, array in (("", data), ("_seg", seg)):
                found = comp_blosc2_params(array.shape, patch_size, array.itemsize)
                sizes[f"blocks{suffix}"], sizes[f"chunks{suffix}"] = found
        save = file_ending_dataset_mapping[ending].save_case
        save(data, seg, properties, str(base / "cases" / key), **sizes)
    files = {
        "nnUNetPlans": {
            "dataset_name": NAME,
            "plans_name": "nnUNetPlans",
            "configurations": configurations,
            "label_manager": "LabelManager",
        },
        "dataset": {
            "channel_names": {"0": "MRI"},
            "labels": {**(REGIONS if regions else LABELS), **({"ignore": 4} if ignore else {})},
            "file_ending": ".nii.gz",
            **({"regions_class_order": [1, 2, 3]} if regions else {}),
        },
        "dataset_fingerprint": {},
        "splits_final": [{"train": keys[1:], "val": keys[:1]}],
    }
    for name, content in files.items():
        (base / f"{name}.json").write_text(json.dumps(content))
    return base


def trainer_for(root, name, kind=None, dataset=NAME):
    """Ready for `get_dataloaders`. It sets nnU-Net's variables in this process."""
    os.environ.update(environment(root))
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    base = root / "preprocessed" / dataset
    plans, about = (
        json.loads((base / f"{n}.json").read_text()) for n in ("nnUNetPlans", "dataset")
    )
    plans["continue_training"] = False
    trainer = (kind or nnUNetTrainer)(plans, name, 0, about, torch.device("cpu"))
    trainer._set_batch_size_and_oversample()
    return trainer
