"""Files to frames, pages, sound and subtitles. All of it runs in the decoder process."""
