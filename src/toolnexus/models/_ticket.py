"""What a model call records of the batch that its request is in."""

import msgspec

from ._llm import Style


class Receipt(msgspec.Struct, frozen=True):
    """How to find a batch. `id` is empty until the provider has given one, and the rest serves to look for it."""

    name: str  # our own
    size: int
    sent_at: int  # Unix time
    id: str = ""


class Ticket(msgspec.Struct, frozen=True):
    """Journals hold its JSON, so its fields are a stored format."""

    place: tuple[str, str]  # the endpoint's address, and the model
    style: Style  # of the request, which a quirk may have moved to another API at that address
    limit: int  # on output, if a budget set one
    request_id: str
    batch: Receipt

    @staticmethod
    def read(text: str) -> "Ticket":
        return msgspec.json.decode(text, type=Ticket)

    def written(self) -> str:
        return msgspec.json.encode(self).decode()
