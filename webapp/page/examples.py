"""The questions that an empty page offers, with files that come with Gradio."""

from gradio import media

from models.notes import Text

EXAMPLES: list[tuple[Text, str | None]] = [
    (Text("Describe this video."), media.get_video("world.mp4")),
    (Text("What animal is this?"), media.get_image("cheetah1.jpg")),
    (Text("What does a GPU do?"), None),
]
