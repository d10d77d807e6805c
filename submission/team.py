"""The team file: its schema, its template, and the label that is derived from it."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from earmark.utils.documents import Schema, normalize_keys, read_yaml
from earmark.utils.errors import EarmarkError
from earmark.utils.files import write_file

Text = Annotated[str, Field(min_length=1)]
EMAIL_PATTERN = r"^[^@\s]+@[^@\s]+$"
MAX_ABBREVIATION_LENGTH = 10

TEMPLATE = """\
# Your team, for `package`. Fill in each blank, and repeat the author block for each author.

# The institution's short name, for labels such as Lastname_INST_task5_1.
institute:

authors:
  - lastname:
    firstname:
    email:
    corresponding: true  # for exactly one author
    affiliation:
      institution:
      department:  # optional
      location:  # city and country

# Optional.
name:  # the system's name
abbreviation:  # at most 10 characters; several systems get a digit each at the end
source_code:  # a URL
"""


class Affiliation(Schema):
    institution: Text
    department: str | None = None
    location: str | None = None


class Author(Schema):
    lastname: Text
    firstname: Text
    email: str = Field(pattern=EMAIL_PATTERN)
    corresponding: bool | None = None
    affiliation: Affiliation


def to_label_component(text: str) -> str:
    """Return `text` as ASCII letters and digits only, so that Müller-Lyer becomes MullerLyer."""
    transliterated = text.translate(str.maketrans({"ß": "ss", **dict(zip("øØłŁđĐıæÆ", "oOlLdDiaA", strict=True))}))
    return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFKD", transliterated))


class Team(Schema):
    institute: Text
    authors: list[Author] = Field(min_length=1)
    name: str | None = None
    abbreviation: str | None = Field(default=None, max_length=MAX_ABBREVIATION_LENGTH)
    source_code: str | None = None

    @model_validator(mode="after")
    def _validate_label_fields(self) -> Self:
        if sum(bool(author.corresponding) for author in self.authors) != 1:
            raise ValueError("exactly one author must have `corresponding: true`")
        if not (to_label_component(self.corresponding_author.lastname) and to_label_component(self.institute)):
            raise ValueError("the label needs Latin letters in the corresponding author's lastname and in institute")
        return self

    @property
    def corresponding_author(self) -> Author:
        return next(author for author in self.authors if author.corresponding)

    @property
    def label(self) -> str:
        """The prefix Lastname_INST of the systems' labels."""
        return f"{to_label_component(self.corresponding_author.lastname)}_{to_label_component(self.institute)}"

    def list_author_entries(self) -> list[dict[str, Any]]:
        return [author.model_dump() | {"corresponding": bool(author.corresponding)} for author in self.authors]


SAMPLE_TEAM = Team(
    institute="SAMPLE",
    authors=[
        Author(
            lastname="Lastname",
            firstname="Firstname",
            email="name@example.org",
            corresponding=True,
            affiliation=Affiliation(institution="Institution", department="Department", location="City, Country"),
        )
    ],
)


def load_team(team_file: Path | None, is_sample: bool) -> Team:
    """Return the team in `team_file`, by default team.yaml in the working directory.

    If the file is missing or unedited, write the template and raise. A sample run needs no default file.
    """
    path = team_file or Path("team.yaml")
    is_unedited = path.is_file() and path.stat().st_size == len(TEMPLATE) and path.read_bytes() == TEMPLATE.encode()
    if path.exists() and not is_unedited:
        return Team.from_document(normalize_keys(read_yaml(path)), path)
    if is_sample and not team_file:
        return SAMPLE_TEAM
    write_file(path, TEMPLATE)
    raise EarmarkError(f"The package needs your team's details. Fill in the template at {path}, and run this again.")
