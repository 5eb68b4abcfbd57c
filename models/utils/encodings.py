"""The encodings in which users' text files come."""

UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Windows' code pages. A few lines are too little to tell these from every other encoding.
ENCODINGS = [*UNICODE, "gb18030", "big5", "cp932", "cp949", "cp874", *(f"cp{page}" for page in range(1250, 1258))]
