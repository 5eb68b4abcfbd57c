"""Interlaced video, in which a frame's odd and even lines show two different moments. Runs in the decoder process."""

from fractions import Fraction
from typing import Any

import av

PROGRESSIVE = 1  # FFmpeg's field orders above this are interlaced


def is_interlaced(frame: Any, stream: Any) -> bool:
    """Some codecs mark each frame, and for the others only the container tells."""
    return bool(frame.interlaced_frame or stream.codec_context.field_order > PROGRESSIVE)


def deinterlace(frame: Any) -> Any:
    """Shows the first field's moment alone. It needs no neighbouring frame, and keeps the detail of what is at rest."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.push(frame)
    graph.push(None)
    return graph.pull()
