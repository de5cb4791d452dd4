"""The tags that say which volume of a 4D series a frame belongs to.

A *mark* is one such property, such as the echo time. The private tags are those that dcm2niix's
notes on each vendor describe.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardloader.sources.formats.dicom.tags import FrameTags, Private

Marks = dict[str, tuple[Any, ...]]  # Only those that the frame has.
_MarkReader = Callable[[FrameTags], list[Any]]

_CONTENT = "FrameContentSequence/"
_HEART = "CardiacSynchronizationSequence/"
_DIFFUSION = "MRDiffusionSequence/"
_TIMING = "MRTimingAndRelatedParametersSequence/"


def marks_of(tags: FrameTags) -> Marks:
    return {name: tuple(found) for name, read in _READERS.items() if (found := read(tags))}


def _numbers(*names: str | Private) -> _MarkReader:
    """The first of these tags that is present, rounded so that noise does not sort."""
    return lambda tags: [round(number, 3) for number in tags.hints(*names)]


def _texts(*names: str | Private) -> _MarkReader:
    return lambda tags: [str(value) for name in names for value in tags.values(name)]


def _image_type(tags: FrameTags) -> list[str]:
    """Magnitude, phase and the like."""
    component = _texts("MRImageFrameTypeSequence/ComplexImageComponent")(tags)
    return component or _texts("ImageType")(tags)[2:]


def _acquisition_time(tags: FrameTags) -> list[str]:
    """Dates and times are written so that they sort as text."""
    of_frame = _texts(_CONTENT + "FrameAcquisitionDateTime")(tags)
    return of_frame or _texts("AcquisitionDate", "AcquisitionTime", "AcquisitionDateTime")(tags)


def _direction(group: int, creator: str, first_offset: int) -> _MarkReader:
    """A vector that is spread over three private tags."""
    axes = [_numbers(Private(group, creator, first_offset + axis)) for axis in range(3)]
    return lambda tags: [number for read in axes for number in read(tags)]


# In the order in which they sort the volumes.
_READERS: dict[str, _MarkReader] = {
    "image type": _image_type,
    "time point": _numbers(_CONTENT + "TemporalPositionIndex", "TemporalPositionIdentifier"),
    "echo time": _numbers("MREchoSequence/EffectiveEchoTime", "EchoTime"),
    "dimension index": _numbers(_CONTENT + "DimensionIndexValues"),
    "Philips diffusion order": _numbers(Private(0x2005, "Philips MR Imaging DD 006", 0x96)),
    "Philips b-value number": _numbers(Private(0x2005, "Philips MR Imaging DD 005", 0x12)),
    "Philips gradient number": _numbers(Private(0x2005, "Philips MR Imaging DD 005", 0x13)),
    "cardiac phase": _numbers(
        _HEART + "NominalPercentageOfCardiacPhase", Private(0x2001, "Philips Imaging DD 001", 0x08)
    ),
    "respiratory phase": _numbers(
        "RespiratorySynchronizationSequence/NominalPercentageOfRespiratoryPhase"
    ),
    "acquisition number": _numbers(_CONTENT + "FrameAcquisitionNumber", "AcquisitionNumber"),
    "acquisition time": _acquisition_time,
    "trigger time": _numbers(_HEART + "NominalCardiacTriggerDelayTime", "TriggerTime"),
    "inversion time": _numbers("MRModifierSequence/InversionTimes", "InversionTime"),
    "PET frame time": _numbers("FrameReferenceTime"),
    "PET image index": _numbers("ImageIndex"),
    "b-value": _numbers(
        _DIFFUSION + "DiffusionBValue",
        Private(0x0019, "SIEMENS MR HEADER", 0x0C),
        Private(0x2001, "Philips Imaging DD 001", 0x03),
        Private(0x0065, "Image Private Header", 0x0A),
    ),
    "gradient direction": _numbers(
        _DIFFUSION + "DiffusionGradientDirectionSequence/DiffusionGradientOrientation",
        Private(0x0019, "SIEMENS MR HEADER", 0x0E),
        Private(0x0065, "Image Private Header", 0x37),
    ),
    "GE b-value": _numbers(Private(0x0043, "GEMS_PARM_01", 0x39)),
    "GE direction": _direction(0x0019, "GEMS_ACQU_01", 0xBB),
    "Philips direction": _direction(0x2005, "Philips MR Imaging DD 001", 0xB0),
    "GE image type": _numbers(Private(0x0043, "GEMS_PARM_01", 0x2F)),
    "echo number": _numbers("EchoNumbers"),
    "flip angle": _numbers(_TIMING + "FlipAngle"),
    "repetition time": _numbers(_TIMING + "RepetitionTime"),
    "tube voltage": _numbers("CTXRayDetailsSequence/KVP"),
    "spin label": _texts(
        "MRArterialSpinLabelingSequence/ASLContext",
        Private(0x2005, "Philips MR Imaging DD 005", 0x29),
    ),
    # Siemens names the b-value and direction in the first of these, and Canon in the second.
    "description": _texts("SequenceName", "ImageComments"),
    "content time": _texts("ContentDate", "ContentTime"),
}
ALL_MARKS = tuple(_READERS)
