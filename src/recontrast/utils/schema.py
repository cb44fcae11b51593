"""The base class of validated, immutable records, and formatting of their validation errors."""

from pydantic import BaseModel, ConfigDict, ValidationError


class StrictModel(BaseModel):
    """A frozen model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def format_validation_error(error: ValidationError) -> str:
    """Format the first entry of `error` as one line."""
    # Prefer an unknown field: a misspelt name also causes a missing-field error.
    details = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    message = "no such setting" if details["type"] == "extra_forbidden" else details["msg"]
    field_path = ".".join(str(part) for part in details["loc"] if not str(part).startswith("("))  # omit union tags
    return ": ".join(filter(None, [field_path, message.removeprefix("Value error, ")]))
