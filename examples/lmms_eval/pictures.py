from PIL import Image


def of_row(row):
    return [Image.open(row["file"]).convert("RGB")]
