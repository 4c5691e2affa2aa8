"""Pictures that a page holds within itself. This needs no torch."""

import base64
import io


def png_url(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
