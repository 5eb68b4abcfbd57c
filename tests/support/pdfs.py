"""PDFs written by hand. A page's grey tells its number, so that a picture of it can be checked."""

import hashlib

import numpy as np

PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


def write(path, objects, trailer=""):
    """Object 1 is the catalog."""
    data, table = "%PDF-1.7\n", ""
    for number, body in enumerate(objects, start=1):
        table += f"{len(data):010d} 00000 n \n"
        data += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    end = f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(data)}\n%%EOF\n"
    path.write_text(f"{data}xref\n0 {size}\n0000000000 65535 f \n{table}{end}", newline="")
    return path


def stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


def pdf(path, pages=3, size=(612, 792), entries="", catalog="", extra=(), trailer="", texts=()):
    """Each page has a square at its top left, and small print. The `extra` objects are numbered from 3."""
    first = 3 + len(extra)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(pages))
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", f"<< /Type /Pages /Kids [{kids}] /Count {pages} >>"]
    objects += extra
    font = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    width, height = size
    for n in range(pages):
        box = f"/MediaBox [0 0 {width} {height}] /Contents {first + 2 * n + 1} 0 R"
        square = f"{(n + 1) % 20 * 10 / 255:.4f} g 0 {height * 0.8} {width * 0.2} {height * 0.2} re f"
        objects += [f"<< /Type /Page /Parent 2 0 R {box} {font} {entries} >>"]
        lines = texts[n].split("\n") if texts else [f"The small print of page {n + 1}"]
        printed = " 0 -8 Td ".join(f"({line}) Tj" for line in lines)
        objects += [stream(f"{square} 0 g BT /F 6 Tf 200 400 Td {printed} ET")]
    return write(path, objects, trailer)


def colour(picture, across, down):
    return picture.getpixel((int(picture.width * across), int(picture.height * down)))


def number_of(picture):
    """Modulo 20."""
    return round(np.mean(colour(picture, 0.1, 0.1)) / 10)


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for i, byte in enumerate(data, start=1):
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


def locked(path, password):
    """One blank page, under the standard's 40-bit scheme. With no `password`, only its owner has one."""
    owner, rights = b"o" * 32, (-64).to_bytes(4, "little", signed=True)
    key = hashlib.md5((password + PADDING)[:32] + owner + rights + b"id").digest()[:5]
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] >>",
        f"<< /Filter /Standard /V 1 /R 2 /P -64 /O <{owner.hex()}> /U <{_rc4(key, PADDING).hex()}> >>",
    ]
    return write(path, objects, "/Encrypt 4 0 R /ID [(id) (id)]")
