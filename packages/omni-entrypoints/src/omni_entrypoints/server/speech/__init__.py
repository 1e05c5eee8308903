"""The routes for speech, transcription and voices."""
