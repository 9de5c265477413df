#pragma once

#include <string_view>

namespace test {

// Each takes the bytes of a file, and returns whether its parser accepts them. It aborts if the
// parser does so wrongly, and lets any exception but a `ddp::Error` through.

bool fuzz_safetensors(std::string_view bytes);
bool fuzz_manifest(std::string_view bytes);
bool fuzz_token_file(std::string_view bytes);

/// The same for bytes from a peer, as a handshake, as heartbeats, as membership messages and as a
/// rank table, which it may accept.
bool fuzz_wire(std::string_view bytes);

}  // namespace test
