"""Writer for synthetic scans as derived MR series."""

import datetime
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from recontrast.contrast import Contrast
from recontrast.errors import RecontrastError
from recontrast.io.dicom.index import read_header
from recontrast.io.itk import RAS_TO_LPS
from recontrast.utils import optional
from recontrast.volume import Volume

_FIRST_SERIES_NUMBER = 9001
_REQUIRED_STUDY_TAGS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PatientPosition", "StudyInstanceUID", "StudyDate"),
    *("StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL_STUDY_TAGS = (
    "SpecificCharacterSet",
    "IssuerOfPatientID",
    "StudyDescription",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "DeidentificationMethodCodeSequence",
    "LongitudinalTemporalInformationModified",
)
_EMPTY_TAGS = (
    "ScanOptions",
    "MRAcquisitionType",
    "RepetitionTime",
    "EchoTime",
    "EchoTrainLength",
    "PositionReferenceIndicator",
)


def quantize_to_int16(volume: Volume) -> Volume:
    """Round `volume` to the non-negative int16 range. Positive voxels stay at least 1."""
    return volume.with_data(np.clip(np.rint(volume.data), volume.data > 0, 2**15 - 1))


def write_series(volume: Volume, contrast: Contrast, study_file: str, subject: str, output_directory: Path) -> None:
    """Write one DICOM file per slice.

    Args:
        volume: A labelled volume from `quantize_to_int16`.
        contrast: The contrast of `volume`.
        study_file: A DICOM file of the study to add the series to. If empty, a study is created for `subject`.
        subject: A BIDS ID.
        output_directory: The directory to create.
    """
    optional.require_extra("clinical", "writing DICOM")
    from pydicom.uid import generate_uid

    affine = RAS_TO_LPS @ volume.affine
    axes = affine[:3, :3] / volume.spacing
    if np.abs(axes.T @ axes - np.eye(3)).max() > 1e-3:
        raise RecontrastError("the voxel grid is sheared, but DICOM requires orthogonal axes; write NIfTI")
    output_directory.mkdir()
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings can contain patient data
        image = _build_series_header(volume, contrast, study_file, subject)
        image.ImageOrientationPatient = _format_decimal_strings(axes[:, :2].T.ravel())
        for index in range(volume.shape[2]):
            image.SOPInstanceUID = generate_uid()
            image.InstanceNumber = index + 1
            image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
            image.ImagePositionPatient = _format_decimal_strings(affine[:3] @ [0, 0, index, 1])
            image.PixelData = volume.data[:, :, index].T.astype("<u2").tobytes()
            image.save_as(output_directory / f"{index + 1:04}.dcm", enforce_file_format=True)


def _build_series_header(volume: Volume, contrast: Contrast, study_file: str, subject: str) -> Any:
    from pydicom import Dataset, FileMetaDataset
    from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

    image: Any = Dataset()
    now = datetime.datetime.now()
    source = read_header(study_file) if study_file else {"PatientID": subject[:64]}
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.update({name: source.get(name) for name in _OPTIONAL_STUDY_TAGS if source.get(name)})
    image.update({name: source.get(name) for name in _REQUIRED_STUDY_TAGS} | dict.fromkeys(_EMPTY_TAGS))
    image.StudyInstanceUID = image.StudyInstanceUID or generate_uid(entropy_srcs=[subject, str(volume.affine)])
    if image.get("PatientIdentityRemoved") == "YES" and "DeidentificationMethodCodeSequence" not in image:
        image.DeidentificationMethod = image.get("DeidentificationMethod", "not stated in the source")  # type 1C
    source_frame_uid = source.get("FrameOfReferenceUID") if study_file == volume.dicom_file else None
    window_max = float(np.percentile(volume.data[volume.data > 0], 99.5))
    image.update(
        {
            "SOPClassUID": MRImageStorage,
            "Modality": "MR",
            "SyntheticData": "YES",
            "ImageType": ["DERIVED", "SECONDARY", "OTHER"],
            "SeriesInstanceUID": generate_uid(),
            "SeriesNumber": _FIRST_SERIES_NUMBER + contrast.channel,
            "SeriesDescription": f"{contrast.label} synthetic, not diagnostic",
            "SeriesDate": f"{now:%Y%m%d}",
            "SeriesTime": f"{now:%H%M%S}",
            "ImageComments": volume.label,
            "DerivationDescription": volume.label,
            "FrameOfReferenceUID": source_frame_uid
            or generate_uid(entropy_srcs=[str(image.StudyInstanceUID), str(volume.affine)]),
            "Manufacturer": "recontrast",
            "SoftwareVersions": version("recontrast"),
            "BodyPartExamined": "BRAIN",
            "ScanningSequence": "RM",
            "SequenceVariant": "NONE",
            "PixelSpacing": _format_decimal_strings(volume.spacing[1::-1]),
            "SliceThickness": _format_decimal_strings(volume.spacing)[2],
            "SpacingBetweenSlices": _format_decimal_strings(volume.spacing)[2],
            "WindowCenter": round(window_max / 2),
            "WindowWidth": round(window_max),
            "Rows": volume.shape[1],
            "Columns": volume.shape[0],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 1,
        }
    )
    return image


def _format_decimal_strings(values: Any) -> list[str]:
    """Format `values` within the 16 characters of DICOM's DS value representation."""
    return [f"{value:.9g}" for value in np.round(values, 8) + 0]
