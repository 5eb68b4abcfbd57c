"""Limits on what a request may hold that no flag changes. docs/media.md lists them for users."""

PICTURE_PIXELS = 250_000_000  # a phone's 200-megapixel mode fits
FRAME_PIXELS = 8192 * 8192
PAGES = 2_000  # of one TIFF or HEIC, which has no index of them
PAGES_SHOWN = 256  # of one document
PAGES_SEARCHED = 10_000  # of one document, for those that bear on a question
LISTED_FRAMES = 2_048  # given one by one, in one API request
TEXT_CHARACTERS = 1_000_000  # far past any context; counting the tokens of more would itself be slow
MAP_CHARACTERS = 200_000
MESSAGES = 2_000
SUBTITLE_BYTES = 16 * 2**20  # of a subtitle file; a long film's has a hundredth of that
PREFIX_CHARACTERS = 200_000
SCHEMA_CHARACTERS = 200_000  # of an answer's schema, and of a request's tools together
SCHEMA_NESTING = 600  # levels, counted through `$ref`: llguidance follows them on the stack, and crashes past its end
SCHEMA_PROPERTIES = 1_000  # of one object: compiling takes a time that grows with their square
CLIP_SECONDS = 1800  # of a match that is written as a clip; its sound is held in memory
EXCERPT_SECONDS, EXCERPT_PIXELS = 300, 1920 * 1080  # of a range that is saved as a clip
