"""The model source behind `model=endpoint`."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from gcdbench.data.class_names import ClassNames
from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import ImageSet
from gcdbench.data.sources import DataSource
from gcdbench.models.base import LoadedModel, ModelSource, expand_size
from gcdbench.models.endpoint.model import Endpoint
from gcdbench.models.endpoint.settings import CLIENT_SETTINGS, EndpointSettings
from gcdbench.settings import Count


class Remote(EndpointSettings, ModelSource):
    """An endpoint, with the format in which image files are sent to it."""

    size: Count | tuple[Count, Count] | None = None
    """A side or (height, width). Image files are scaled to cover it, and center-cropped."""
    channels: Annotated[int, Field(ge=1, le=4)] = 3
    """Image files are sent as grayscale (1), RGB (3) or RGBA (4)."""

    is_identified_by_weights: ClassVar[bool] = False
    live: ClassVar[bool] = True
    excluded_from_key: ClassVar[tuple[str, ...]] = CLIENT_SETTINGS

    def load(self, root: Path) -> LoadedModel:
        """Create the endpoint. A model server's metadata sets the images' channels and size."""
        endpoint = Endpoint(**{name: getattr(self, name) for name in EndpointSettings.model_fields})
        spec = endpoint.fetch_input_spec()
        channel_count, size = spec.find_image_format() if spec else (None, None)
        input_format = InputFormat(channel_count or self.channels, expand_size(self.size) or size)
        return LoadedModel(
            endpoint, input_format, "probabilities", class_names=endpoint.class_names
        )

    def load_with_images(self, root: Path, dataset: DataSource) -> tuple[LoadedModel, ImageSet]:
        """Load both. Unless `classes` lists names, responses are matched to the dataset's."""
        model, images = super().load_with_images(root, dataset)
        if not model.class_names:
            decoder = model.network.decoder
            class_count = decoder.class_count or images.classes or int(images.labels.max()) + 1
            decoder.classes = ClassNames(images.class_names or list(map(str, range(class_count))))
        return model, images
