"""Whether and why a collection's encoder may still change by itself. Every transition is a method here."""

from pydantic import BaseModel, ConfigDict, Field


class TrainingState(BaseModel):
    model_config = ConfigDict(frozen=True)

    is_pinned: bool = Field(False, description="The encoder changes only when a user swaps it.")
    has_bootstrap_encoder: bool = Field(
        False, description="The encoder was trained on the start of an ingest, and is replaced at its end."
    )
    is_visual_input_pending: bool = Field(
        False, description="The first records had tags alone, and no setting excluded a visual input."
    )

    def with_pinned(self, is_pinned: bool) -> TrainingState:
        """Apply the setting `retrain`."""
        return self.model_copy(update={"is_pinned": is_pinned})

    def start_bootstrap(self) -> TrainingState:
        """The encoder has gained a visual input, and has yet to learn from any record's vector."""
        return self.model_copy(update={"has_bootstrap_encoder": True})

    def finish_bootstrap(self) -> TrainingState:
        """The encoder has been retrained on the whole first ingest."""
        return self.model_copy(update={"has_bootstrap_encoder": False})

    def finish_swap(self) -> TrainingState:
        """A user has chosen the encoder, which settles its inputs."""
        return TrainingState(is_pinned=self.is_pinned)
