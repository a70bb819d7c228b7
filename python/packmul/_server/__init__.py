"""OpenAI's API over the decoder. Scheduling is the decoder's, and HTTP is FastAPI's."""
