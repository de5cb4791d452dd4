"""Small scans, and structures on them in each format. Every affine here is DICOM's: LPS."""

import re
import shlex

import nrrd
import numpy as np
from click.testing import CliRunner
from pydicom import dcmread, uid
from pydicom.dataset import FileMetaDataset
from pydicom.pixels import pack_bits
from scipy.spatial.transform import Rotation

from shardloader.cli.convert import main
from tests.conversion import trees
from tests.sources.formats import scanner

SHAPE = (12, 10, 6)
UPRIGHT = np.array([[0.8, 0, 0, -5], [0, 1.2, 0, 30], [0, 0, 2.5, -100], [0, 0, 0, 1]])
OBLIQUE = UPRIGHT.copy()
OBLIQUE[:3, :3] = (
    Rotation.from_euler("xyz", [25, -15, 40], degrees=True).as_matrix() @ UPRIGHT[:3, :3]
)
TILTED = UPRIGHT.copy()
TILTED[1, 2] = 0.7
TO_RAS = np.diag([-1.0, -1, 1, 1])


def box(*sides, shape=SHAPE):
    inside = np.zeros(shape, bool)
    inside[tuple(slice(*side) for side in sides)] = True
    return inside


LIVER, TUMOUR = box((2, 10), (1, 8), (1, 5)), box((7, 11), (3, 5), (2, 4))
BOTH = np.where(TUMOUR, 2, LIVER).astype(np.uint8)


def world(affine, points):
    return np.asarray(points, float) @ affine[:3, :3].T + affine[:3, 3]


def _plane_tags(affine):
    sizes = np.linalg.norm(affine[:3, :2], axis=0)
    cosines = (affine[:3, :2] / sizes).T.ravel().round(8).tolist()
    return cosines, sizes[::-1].round(6).tolist()


def scan(folder, series, affine=UPRIGHT, voxels=None, patient="p", **tags):
    voxels = trees.voxels(series, SHAPE) if voxels is None else voxels
    folder.mkdir(parents=True, exist_ok=True)
    cosines, spacing = _plane_tags(affine)
    tags = {"Modality": "CT", "PatientID": patient, "StudyInstanceUID": series[:-2], **tags}
    for z in range(voxels.shape[2]):
        scanner.write_slice(
            folder / f"{z}.dcm",
            np.ascontiguousarray(voxels[..., z].T),
            SeriesInstanceUID=series,
            ImageOrientationPatient=cosines,
            ImagePositionPatient=world(affine, [0, 0, z]).round(4).tolist(),
            PixelSpacing=spacing,
            **tags,
        )


def _save(path, modality, sop_class, syntax=uid.ExplicitVRLittleEndian, **tags):
    file = scanner.item(
        SpecificCharacterSet="ISO_IR 192",
        Modality=modality,
        SOPClassUID=sop_class,
        SOPInstanceUID="1.9.9",
        **tags,
    )
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    scanner.save(path, file)


def outlines(inside):
    """For a box: a rectangle on each of its slices, between the voxels' centres."""
    (x, y, z), (x_end, y_end, z_end) = (f(np.argwhere(inside), axis=0) for f in (np.min, np.max))
    corners = [(x - 0.5, y - 0.5), (x_end + 0.5, y - 0.5), (x_end + 0.5, y_end + 0.5)]
    corners.append((x - 0.5, y_end + 0.5))
    return [[(*corner, height) for corner in corners] for height in range(z, z_end + 1)]


def rtstruct(path, series, contours, affine=UPRIGHT, kind="CLOSED_PLANAR"):
    """`contours` has each structure's polygons in voxels, or a box."""
    rois, drawn = [], []
    for number, (name, polygons) in enumerate(contours.items(), 7):
        polygons = outlines(polygons) if isinstance(polygons, np.ndarray) else polygons
        rois.append(scanner.item(ROINumber=number, ROIName=name))
        own = [
            scanner.item(
                ContourGeometricType=kind,
                NumberOfContourPoints=len(polygon),
                ContourData=world(affine, polygon).round(4).ravel().tolist(),
            )
            for polygon in polygons
        ]
        drawn.append(scanner.item(ReferencedROINumber=number, ContourSequence=own[::-1]))
    study = scanner.item(RTReferencedSeriesSequence=[scanner.item(SeriesInstanceUID=series)])
    _save(
        path,
        "RTSTRUCT",
        uid.RTStructureSetStorage,
        uid.ImplicitVRLittleEndian,
        ReferencedFrameOfReferenceSequence=[scanner.item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=rois,
        ROIContourSequence=drawn[::-1],
    )


def seg(path, series, structures, affine=UPRIGHT, kind="BINARY", **measures):
    """Without its blank frames, and with the others in no order."""
    arrays = list(structures.values())
    if kind == "LABELMAP":
        arrays = [np.select(arrays[::-1], range(len(arrays), 0, -1))]
    frames = [
        (number, z, array[..., z].T)
        for number, array in enumerate(arrays, 1)
        for z in range(array.shape[2])
        if array[..., z].any()
    ]
    frames = [frames[n] for n in np.random.default_rng(0).permutation(len(frames))]
    groups = [
        scanner.group(
            PlanePositionSequence={
                "ImagePositionPatient": world(affine, [0, 0, z]).round(4).tolist()
            },
            **(
                {}
                if kind == "LABELMAP"
                else {"SegmentIdentificationSequence": {"ReferencedSegmentNumber": number}}
            ),
        )
        for number, z, _ in frames
    ]
    pixels = np.array([pixels for *_, pixels in frames]).astype(np.uint8)
    (cosines, spacing), bits = _plane_tags(affine), 1 if kind == "BINARY" else 8
    names = dict(enumerate(structures, 1)) | ({0: "Background"} if kind == "LABELMAP" else {})
    _save(
        path,
        "SEG",
        uid.SegmentationStorage,
        SegmentationType=kind,
        **({"MaximumFractionalValue": 200} if kind == "FRACTIONAL" else {}),
        ReferencedSeriesSequence=[scanner.item(SeriesInstanceUID=series)],
        SegmentSequence=[scanner.item(SegmentNumber=n, SegmentLabel=t) for n, t in names.items()],
        SharedFunctionalGroupsSequence=[
            scanner.group(
                PlaneOrientationSequence={"ImageOrientationPatient": cosines},
                PixelMeasuresSequence={"PixelSpacing": spacing, **measures},
            )
        ],
        PerFrameFunctionalGroupsSequence=groups,
        FrameOfReferenceUID="1.8",
        NumberOfFrames=len(frames),
        Rows=pixels.shape[1],
        Columns=pixels.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=bits,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelRepresentation=0,
        PixelData=pack_bits(pixels) if bits == 1 else pixels.tobytes(),
    )


def slicer(path, layers, segments, affine=UPRIGHT):
    """`segments` has each one's layer and value, or None as before Slicer 4.11."""
    directions = affine[:3, :3].T
    header = {"space": "left-posterior-superior", "space origin": affine[:3, 3], "encoding": "raw"}
    if layers.ndim == 4:
        directions = np.vstack([[np.nan] * 3, directions])
    for number, place in enumerate(segments.values()):
        header[f"Segment{number}_Name"] = f"@{number}@"
        if place:
            header[f"Segment{number}_Layer"], header[f"Segment{number}_LabelValue"] = map(
                str, place
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), layers.astype(np.uint8), header | {"space directions": directions})
    data = path.read_bytes()
    for number, name in enumerate(segments):  # pynrrd writes only ASCII.
        data = data.replace(f"@{number}@".encode(), name.encode(), 1)
    path.write_bytes(data)


def nifti(path, voxels=None, affine=UPRIGHT):
    voxels = trees.voxels(path.parent.name + path.name, SHAPE) if voxels is None else voxels
    return trees.save(
        path, voxels.astype(np.uint8) if voxels.dtype == bool else voxels, TO_RAS @ affine
    )


def masks(summary):
    return {key: one["mask"][0] for key, one in trees.by_key(summary).items() if "mask" in one}


def typed(source, output, *flags):
    """Run convert-dataset."""
    return CliRunner().invoke(
        main, [str(source), "--to", "arrow", "-o", str(output), "-j1", *flags]
    )


def flags_in(advice, flag):
    """Every use of `flag` in a message, as a shell would pass them on."""
    values = re.findall(rf"{flag} (\S*'[^']*'|\S+?)(?=\.?(?:\s|$))", advice)
    return [word for value in values for word in (flag, *shlex.split(value))]


def scanner_file(path):
    """A slice of `scan`, with the tags that highdicom needs to draw on it."""
    file = dcmread(path)
    blanks = "PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"
    for keyword in blanks.split():
        setattr(file, keyword, None)
    file.FrameOfReferenceUID, file.SliceThickness = "1.8", 2.5
    return file
