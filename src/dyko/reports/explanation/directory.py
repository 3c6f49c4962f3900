"""The report's output directory. Its files are replaced together, so a failed run never mixes two models."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dyko.classifier.inference import is_generated_table
from dyko.cohort.ids import encode_file_stem
from dyko.core.errors import format_truncated_list
from dyko.core.files import StrPath, validate_output_file
from dyko.core.progress import logger
from dyko.reports.explanation.figure import PNG_SIGNATURE
from dyko.reports.explanation.geojson import GEOJSON_SIGNATURE
from dyko.reports.page import HTML_SIGNATURE, has_signature

INDEX_FILE, PREDICTIONS_FILE, SLIDES_DIRECTORY = "index.html", "predictions.csv", "explanations"
ASSETS_DIRECTORY = Path(SLIDES_DIRECTORY, "assets")  # the files that pages share
COHORT_SCRIPT, ASSET_PREFIX = "dyko-cohort.js", "dyko-"
SIGNATURES_BY_SUFFIX = {".html": HTML_SIGNATURE, ".png": PNG_SIGNATURE, ".geojson": GEOJSON_SIGNATURE}


def get_slide_file(slide_id: str, suffix: str) -> Path:
    """Return the path of the `suffix` file of `slide_id`, relative to the output directory."""
    return Path(SLIDES_DIRECTORY, encode_file_stem(slide_id) + suffix)


class ReportDirectory:
    """The output directory at `path`. Without `overwrite`, a conflicting file is refused on construction."""

    def __init__(self, path: StrPath, slide_ids: Iterable[str], overwrite: bool) -> None:
        self.path = Path(path).expanduser()
        self._files = [
            get_slide_file(slide_id, suffix) for slide_id in slide_ids for suffix in SIGNATURES_BY_SUFFIX
        ]
        self._files += [Path(PREDICTIONS_FILE), Path(INDEX_FILE)]
        for file in self._files:
            is_replaceable = self._is_report_table if file.suffix == ".csv" else _is_generated_file
            validate_output_file(self.path / file, is_replaceable=is_replaceable, overwrite=overwrite)

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a hidden staging directory, and move its files to `path` if the block succeeds."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(".partial", ".", self.path) as name:
                staging_directory = Path(name)
                (staging_directory / ASSETS_DIRECTORY).mkdir(parents=True)
                yield staging_directory
                self._commit_files(staging_directory)
        finally:
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()

    def _is_report_table(self, path: Path) -> bool:
        """Require an index page beside `path`. Otherwise the table is from `predict`, of any slides."""
        return (self.path / INDEX_FILE).exists() and is_generated_table(path)

    def _commit_files(self, staging_directory: Path) -> None:
        slides_directory = self.path / SLIDES_DIRECTORY
        assets_directory = self.path / ASSETS_DIRECTORY
        assets_directory.mkdir(parents=True, exist_ok=True)
        unused_assets = set(assets_directory.glob(f"{ASSET_PREFIX}*"))
        for source in list((staging_directory / ASSETS_DIRECTORY).iterdir()):
            unused_assets.discard(source.replace(assets_directory / source.name))
        for file in self._files:
            source, target = staging_directory / file, self.path / file
            if source.exists():
                source.replace(target)
            elif target.exists() and _is_generated_file(target):
                target.unlink()  # it would be mistaken for this run's output
        pages = {file.relative_to(self.path) for file in slides_directory.glob("*.html")}
        if stale_ids := sorted(file.stem for file in pages.difference(self._files)):
            logger.warning(
                "%s also holds an earlier run's pages, which the index omits: %s.",
                slides_directory,
                format_truncated_list(stale_ids, 3),
            )
        else:  # no page refers to them
            for asset in unused_assets:
                asset.unlink()


def _is_generated_file(path: Path) -> bool:
    return has_signature(path, SIGNATURES_BY_SUFFIX[path.suffix])
