"""What a video has besides its frames."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Track:
    number: int  # among the file's tracks of its kind, from 0
    language: str = ""
    is_extra: bool = False  # a commentary or a description, or subtitles for only the lines in a foreign language

    def goes_with(self, other: "Track") -> bool:
        """A second microphone goes with the first, while a dub or a commentary is another version of the sound."""
        languages = {self.language, other.language} - {""}
        return not self.is_extra and len(languages) < 2


@dataclass(frozen=True)
class Tracks:
    """The tracks of each kind are in order of preference."""

    sound: tuple[Track, ...] = ()
    sound_end: float = 0.0  # as the header states it; sound may go on after the last frame
    subtitles: tuple[Track, ...] = ()  # as text
