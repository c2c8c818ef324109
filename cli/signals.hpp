// Lets Ctrl-C end a save through its own cleanup.
#pragma once

namespace tonnage::cli {

/// From now on, the first SIGINT, SIGTERM or SIGHUP is only noted. A second of its kind kills.
void defer_interrupts();
bool is_interrupted();
/// Ends the process by the noted signal, if there is one, so that a shell's loop stops too.
void deliver_interrupt();

}  // namespace tonnage::cli
