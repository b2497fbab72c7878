// The hook behind the page of one grant, sweep or host.
import { changeAddress } from "../address.js";
import { usePoll } from "../polling.js";
import { useLayoutEffect } from "../ui.js";

// Polls GetDetail for the address's `id`, and `kind` is grant, sweep or host. If a name was given, it is replaced in
// the address by the id that `idOf(detail)` returns. So the page never moves on to a later owner of that name.
export function useDetail(kind, address, idOf) {
  const poll = usePoll("GetDetail", { [kind]: address.id ?? "" });
  const id = poll.data && idOf(poll.data);
  // A plain effect would run later, perhaps when the user has already gone to another page.
  useLayoutEffect(() => {
    if (id && id !== address.id) changeAddress({ id }, { replace: true });
  }, [id]);
  return poll;
}
