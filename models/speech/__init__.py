"""The words of a video: from its subtitles or from Whisper, and into a request."""
