"""OpenAI's messages: one reader and one writer, for the API, a batch's lists, Python and remote backends."""
