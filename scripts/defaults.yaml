# What scripts/serve serves when no model is named.
model-path: HuggingFaceTB/SmolLM2-1.7B-Instruct
