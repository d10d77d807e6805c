import random

import pandas as pd
import pytest
import yaml

from earmark import EarmarkError, score
from earmark.utils.documents import dump_yaml, parse_yaml
from earmark.utils.tables import format_table, parse_table


def encode_in_random_dialect(frame, generator):
    """Return `frame` as CSV bytes, with a random column order, separator, preamble, encoding and so on."""

    def draw_boolean():
        return generator.random() < 0.5

    if draw_boolean():
        frame = frame[generator.sample(list(frame), frame.shape[1])]
    if draw_boolean():
        frame = frame.assign(Comment='Müller said "naïve", twice; at the café')
    frame = frame.rename(columns=generator.choice([str, str.upper, " {} ".format, lambda name: name.replace("_", " ")]))
    separator = generator.choice(",;\t")
    text = frame.to_csv(sep=separator, decimal=generator.choice(".,"), index=draw_boolean(), lineterminator="\n")
    lines = text.splitlines()
    for blank in ("", separator * (frame.shape[1] - 1)):
        if draw_boolean():
            lines.insert(generator.randint(1, len(lines)), blank)
    lines = generator.choice([[], ["Results of our system, 2019", ""], [f"sep={separator}"]]) + lines
    encoding = generator.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    return generator.choice(["\n", "\r\n", "\r"]).join(lines).encode(encoding)


@pytest.mark.parametrize("seed", range(40))
def test_score_is_independent_of_the_csv_dialect(finished_run, tmp_path, seed):
    original_paths = [finished_run / "validate.csv", finished_run / "truth.csv"]
    generator = random.Random(seed)
    for path in original_paths:
        (tmp_path / path.name).write_bytes(encode_in_random_dialect(pd.read_csv(path), generator))
    assert score("validate.csv", "truth.csv") == score(*original_paths)


@pytest.mark.parametrize("removed_byte_count", [2, 3, 40, 90])
def test_truncated_annotation_file_is_rejected(finished_run, tmp_path, removed_byte_count):
    (tmp_path / "truncated.csv").write_bytes((finished_run / "truth.csv").read_bytes()[:-removed_byte_count])
    with pytest.raises(EarmarkError, match=r"truncated\.csv.*is truncated"):
        score(finished_run / "validate.csv", "truncated.csv")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"file,x\na.wav,0,5\nb.wav,0,7\n", "do not match its header"),
        (b"file,x\na.wav,1\nb.wav,0,7\n", "do not match its header"),
        (b"file,x,X\na.wav,1,2\n", "more than one column"),
        (b"a.wav,1\n", "no header"),
        (b"", "no header"),
        (b"file,x\n", "no rows"),
        (b"title\nfile,x\n\na.wav,50%\n", r"line 4 \(a.wav\)"),
    ],
)
def test_malformed_table_error_names_the_cause(content, expected_message):
    with pytest.raises(EarmarkError, match=expected_message):
        parse_table(content, "t.csv", ["file"]).parse_finite_floats(["x"])


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["犬"], "utf-8"),
        (["Łódź"], "utf-16"),
        (["Geräusch", "Motorsäge", "Straßenlärm"], "cp1252"),
        (["szczekanie psów", "piła łańcuchowa", "śpiew"], "cp1250"),
        (["собака", "петух", "дождь"], "cp1251"),
        (["σκύλος", "βροχή"], "cp1253"),
        (["犬の鳴き声", "あめの音"], "shift_jis"),
    ],
)
def test_text_encoding_is_detected(names, encoding):
    content = "file,label\n" + "".join(f"{index}.wav,{name}\n" for index, name in enumerate(names * 6))
    assert parse_table(content.encode(encoding), "t.csv", ["file"]).get_text("label") == names * 6


@pytest.mark.parametrize(
    "rows", ['a.wav,x,"\nb.wav,x,y\nc.wav,x,"', 'a.wav,",y\nb.wav,",y', 'a.wav,x,"loud\nb.wav,x,6"']
)
def test_unclosed_quotation_mark_is_rejected(rows):
    with pytest.raises(EarmarkError, match=r"line 3.*ditto"):
        parse_table(f"file,label,notes\n0.wav,x,y\n{rows}\n".encode(), "t.csv", ["file"])


def test_quoted_cell_may_contain_newlines():
    table = parse_table(b'file,notes\na.wav,"wind, then rain,\nthen a dog"\nb.wav,\n', "t.csv", ["file"])
    assert table.get_text("file") == ["a.wav", "b.wav"]


def test_names_round_trip_as_strings_through_csv_and_yaml():
    names = ["No", "007", "089", "NA", "null", "1e3", "Müller", "犬", "=1+1", "-x", "'=y", "a,b"]
    csv_text = format_table(pd.DataFrame({"file": names, "x": -1}))
    assert not any(line.startswith(("=", "-")) for line in csv_text.splitlines())
    assert parse_table(csv_text.encode(), "t.csv", ["file"]).get_text("file") == names
    assert yaml.safe_load(dump_yaml(names)) == names
    assert parse_yaml("[No, 007, Müller, 1.10]", "y") == ["No", "007", "Müller", "1.10"]
