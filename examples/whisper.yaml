# Speech to text. It answers /v1/audio/transcriptions and /v1/audio/translations.
# docs/reference/topologies.md says what the engine's image needs in order to decode audio.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: whisper
spec:
  model:
    uri: hf://openai/whisper-large-v3
    task: transcribe
    aliases: [whisper-1]
  engine: {version: "0.33.0"}
