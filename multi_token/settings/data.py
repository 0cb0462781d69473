"""How rows are read, and what `check-data`, `evaluate` and `predict` can be told about them."""

import codecs
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, DirectoryPath, Field

from multi_token.settings.base import Names, Settings


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError("give the name of a text encoding, such as cp1251 or shift_jis") from error
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class DataSettings(Settings):
    dataset_split: str | None = Field(None, description="The split to read, where the dataset has several.")
    prompt: str | None = Field(
        None, description="The question for rows that have none. Default: the one that was trained."
    )
    media_column: str | None = Field(None, description="A plain table's column of files, if its name is unusual.")
    answer_column: Names | None = Field(
        None, description="A plain table's column of answers, if its name is unusual. Several make one JSON answer."
    )
    answer_kind: Literal["text", "number", "tags", "json"] | None = Field(
        None, description="How answers are scored: text, number, tags or json. Default: as the references look."
    )
    describe: str | None = Field(
        None, description='What each item is, as a template over the columns, such as "a {colour} {kind}".'
    )
    encoding: Encoding | None = Field(None, description="Of a file of rows that is not Unicode, such as cp1252.")
    media_root: DirectoryPath | None = Field(None, description="Where relative paths start. Default: beside the rows.")
    ignore_columns: Names = Field([], description="Columns to leave out, though they could change a row's meaning.")


class CacheSettings(Settings):
    feature_cache: bool | None = Field(None, description="Keep encoded features on disk. Default: unless streaming.")
    feature_cache_dir: str | None = Field(
        None, description="Default: $MULTI_TOKEN_CACHE, or ~/.cache/multi_token/features."
    )
    feature_cache_gb: float | None = Field(
        None, gt=0, description="The most that the feature cache holds. Default: 20."
    )


class CheckSettings(Settings):
    show: int = Field(3, ge=0, description="Rows to show as the model reads them.")
    output_json: Path | None = Field(None, description="Where to write the report.")


class PredictSettings(DataSettings):
    batch_size: int = Field(16, ge=1, description="Rows answered at once.")
    choices: Names = Field(
        [], max_length=1000, description="Answer with one of these, and give each one's probability."
    )


class PredictFileSettings(CacheSettings, PredictSettings):
    dataset_path: str | None = Field(None, description="A dataset, or a plain folder of media files.")
    output_path: Path = Field(description="A .csv or .jsonl file. An unfinished one is continued.")
    overwrite: bool = Field(False, description="Start --output_path afresh.")
    max_bad_rows: float | None = Field(
        None, ge=0, description="Fail at the end if more rows have an error: a count, or below 1 a fraction."
    )


class EvaluateSettings(CacheSettings, PredictSettings):
    dataset_path: str | None = Field(None, description="A file, folder or hub id.")
    output_json: Path | None = Field(None, description="Where to write the scores.")
    predictions_path: Path | None = Field(None, description="Where to write each row's answer, as JSONL.")
    report: Path | None = Field(None, description="Where to write a page of the scores and the worst rows, as HTML.")
    group_by: str | None = Field(None, description="Also give the scores for each value of this column.")
    max_bad_rows: float = Field(0, ge=0, description="Bad rows to skip: a count, or below 1 a fraction.")
    metrics: Names = Field([], description="Scores to give besides the usual ones, such as a plugin's.")
    no_text_drift: bool = Field(
        False, description="Skip the comparison of text answers with the base's, which loads it."
    )
    no_shuffled: bool = Field(False, description="Skip the score with shuffled media.")
