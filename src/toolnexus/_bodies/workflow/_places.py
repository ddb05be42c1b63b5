"""The `concurrency` of `flow.map`. An item needs a place to work, and gives it up while it waits for a person."""

import trio


class Place:
    """One item's claim on the `room` of its map. `outer` is that of the item that started the map, if there is one."""

    task: object = None  # that runs the item

    def __init__(self, room: trio.Semaphore, outer: "Place | None") -> None:
        """The room has been acquired for it."""
        self._room, self._outer = room, outer
        self._is_held = True
        self._working = 0  # steps under way, also in inner maps

    async def start_work(self) -> None:
        if self._outer:
            await self._outer.start_work()
        try:
            if not self._is_held:
                await self._room.acquire()
                if self._is_held:  # another step of the item was quicker
                    self._room.release()
                self._is_held = True
        except BaseException:
            if self._outer:
                self._outer.end_work()
            raise
        self._working += 1

    def end_work(self) -> None:
        self._working -= 1
        if self._outer:
            self._outer.end_work()

    def give_way(self) -> bool:
        """Let another item in, unless a step of this one is under way. Return whether that has freed any place."""
        freed = not self._working and self.release()
        return bool(self._outer and self._outer.give_way()) or freed

    def release(self) -> bool:
        was_held, self._is_held = self._is_held, False
        if was_held:
            self._room.release()
        return was_held
