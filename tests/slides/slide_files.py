"""Write small synthetic slides in real file formats."""

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import dcmread
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid

GLASS_COLOR = (243, 243, 243)
EOSIN_COLOR = (205, 120, 180)
LABEL_COLOR = (0, 255, 0)  # absent from tissue, so it reveals any copy of a label image


def make_tissue(height, width, seed=0, color=EOSIN_COLOR, contrast=25):
    """Return smooth noise around `color`, so that no two areas are equal."""
    knots = np.random.default_rng(seed).normal(size=(height // 12 + 2, width // 12 + 2)).astype(np.float32)
    field = cv2.resize(knots, (width, height), interpolation=cv2.INTER_CUBIC).clip(-2, 2)
    return (np.float32(color) + contrast * field[..., None]).clip(0, 255).astype(np.uint8)


def make_glass(height, width, color=GLASS_COLOR):
    noise = np.random.default_rng(0).integers(-2, 3, (height, width, 1), np.int16)
    return (np.int16(color) + noise).clip(0, 255).astype(np.uint8)


def downsample(pixels, factor=2):
    size = pixels.shape[1] // factor, pixels.shape[0] // factor
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def make_resolution_tags(mpp):
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"} if mpp else {}


def save_tiff(path, pixels, mpp=0.5, levels=(1, 4), **options):
    """Write a generic pyramidal TIFF with the downsample factors in `levels`."""
    options = {"tile": (128, 128), "compression": "jpeg", "photometric": "rgb", "metadata": None} | options
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        for factor in levels:
            file.write(
                downsample(pixels, factor),
                subfiletype=int(factor > 1),
                **make_resolution_tags(mpp),
                **options,
            )
    return path


def save_svs(path, pixels, mpp=0.5, levels=(1, 4), compression="jpeg"):
    """Write an Aperio slide with a label and a macro image."""
    options = {"photometric": "rgb", "metadata": None}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        for factor in levels:
            description = f"Aperio Image Library|AppMag = 20|MPP = {mpp}"
            level = downsample(pixels, factor)
            file.write(level, tile=(112, 112), compression=compression, description=description, **options)
        for subfile_type, name in ((1, "label"), (9, "macro")):
            label_image = np.full((60, 80, 3), LABEL_COLOR, np.uint8)
            file.write(
                label_image,
                subfiletype=subfile_type,
                description=f"Aperio Image Library\n{name} 80x60",
                **options,
            )
    return path


def save_png(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1, **options)
    return path


def save_scn(path, pixels, corner, size, has_objective=True):
    """Write a Leica slide of 0.5 µm/px and `size`, of which only `pixels`, at `corner`, were scanned."""

    def format_image_xml(page_index, shape, corner, size):
        extent = f'sizeX="{shape[1]}" sizeY="{shape[0]}"'
        (x, y), (width, height) = 500 * np.array([corner, size])
        objective = "<objectiveSettings><objective>20</objective></objectiveSettings>"
        return f"""<image><pixels {extent}><dimension {extent} r="0" ifd="{page_index}"/></pixels>
        <view sizeX="{width}" sizeY="{height}" offsetX="{x}" offsetY="{y}"/><scanSettings>
        {objective if has_objective else ""}<illuminationSettings>
        <illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"""

    label_image = np.full((64, 64, 3), LABEL_COLOR, np.uint8)
    images = format_image_xml(1, label_image.shape, (0, 0), size)
    images += format_image_xml(0, pixels.shape, corner, pixels.shape[1::-1])
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{size[0] * 500}" sizeY="{size[1] * 500}">{images}</collection></scn>"""
    save_tiff(path, pixels, levels=(1,), description=xml, compression="zlib")
    tifffile.imwrite(path, label_image, append="force", tile=(64, 64), metadata=None)
    return path


def save_dicom(directory, pixels, names=("0.dcm", "1.dcm"), seed="series"):
    """Write one series of 0.5 µm/px, with a file for each level. Each level is a single frame."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        level = downsample(pixels, 2**index)
        measures, shared_groups, dataset = Dataset(), Dataset(), Dataset()
        measures.PixelSpacing = [0.0005 * 2**index] * 2
        shared_groups.PixelMeasuresSequence = [measures]
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.SOPClassUID = VLWholeSlideMicroscopyImageStorage
        dataset.SeriesInstanceUID = generate_uid(entropy_srcs=[seed])
        dataset.SOPInstanceUID = generate_uid(entropy_srcs=[seed, str(index)])
        dataset.ImageType = ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED" if index else "NONE"]
        dataset.DimensionOrganizationType = "TILED_FULL"
        dataset.SharedFunctionalGroupsSequence = [shared_groups]
        dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = level.shape[:2]
        dataset.set_pixel_data(level, "RGB", 8, generate_instance_uid=False)
        dataset.NumberOfFrames = 1
        dataset.save_as(directory / name, enforce_file_format=True)
    return directory / names[0]


def encode_jpeg(pixels, color_space, subsampling="444", has_marker=True):
    """Return a JPEG stream with components in `color_space`, optionally without its JFIF or Adobe marker."""
    stream = imagecodecs.jpeg8_encode(
        np.ascontiguousarray(pixels), 95, colorspace="rgb", outcolorspace=color_space, subsampling=subsampling
    )
    return stream if has_marker else stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]


def split_blocks(pixels, side):
    """Return the blocks of `pixels` in row-major order, padded to `side`."""
    padded = np.pad(pixels, [(0, -len(pixels) % side), (0, -pixels.shape[1] % side), (0, 0)], "edge")
    rows = np.split(padded, len(padded) // side)
    return [np.ascontiguousarray(block) for row in rows for block in np.hsplit(row, row.shape[1] // side)]


def save_encapsulated_dicom(directory, pixels, syntax, encode, photometric="RGB", **options):
    """Write a series like `save_dicom`, in frames of 128 px that `encode` compresses."""
    path = save_dicom(directory, pixels)
    for file in (path, directory / "1.dcm"):
        dataset = dcmread(file)
        frames = list(map(encode, split_blocks(dataset.pixel_array, 128)))
        dataset.PixelData = encapsulate(frames, **options)
        dataset["PixelData"].VR = "OB"
        dataset.Rows, dataset.Columns, dataset.NumberOfFrames = 128, 128, len(frames)
        dataset.PhotometricInterpretation, dataset.file_meta.TransferSyntaxUID = photometric, syntax
        dataset.save_as(file, enforce_file_format=True)
    return path


def save_ome_zarr(path, pixels, version="0.4", axes="cyx"):
    """Write a pyramid of 0.5 µm/px. Version 0.5 uses Zarr 3."""
    import zarr

    group = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)
    datasets = []
    for index, factor in enumerate((1, 4)):
        level = np.moveaxis(downsample(pixels, factor), -1, 0)
        level = level[None, :, None] if axes == "tczyx" else level
        group.create_array(str(index), data=level, chunks=(*[1] * (len(axes) - 2), 200, 300))
        scale = [*[1] * (len(axes) - 2), 500 * factor, 500 * factor]
        datasets.append(
            {"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    named_axes = [{"name": name} | ({"unit": "nanometer"} if name in "zyx" else {}) for name in axes]
    metadata = {"multiscales": [{"version": version, "axes": named_axes, "datasets": datasets}]}
    group.attrs.update({"ome": metadata} if version == "0.5" else metadata)
    return path


def corrupt_blocks(path, block_indices, page_index=0):
    """Overwrite 16 bytes inside each TIFF block in `block_indices`."""
    with tifffile.TiffFile(path) as file:
        offsets, sizes = file.pages[page_index].dataoffsets, file.pages[page_index].databytecounts
    with path.open("r+b") as file:
        for index in block_indices:
            file.seek(offsets[index] + sizes[index] * 2 // 3)
            file.write(b"\xff\xd9" * 8)
