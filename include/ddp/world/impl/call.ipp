#pragma once

#include "ddp/error.hpp"
#include "ddp/world/call.hpp"

namespace ddp::detail {

DDP_DECL void append(std::string& text, const Call& call) {
  text += call.name.view();
  if (call.count == Call::any_count) text += concat("(array of ", call.type, ")");
  if (call.count >= 0) text += concat("(", call.count, " x ", call.type, ")");
  if (call.root != Call::unstated)
    text += concat(call.name == send_name ? " to rank " : " from rank ", call.root);
  if (call.object == Call::outside_group) text += " outside the group";
  if (call.object == Call::inside_group) text += " of a group";
}

DDP_DECL int checked_root(std::int64_t root, int size) {
  if (root < 0 || root >= size)
    throw_error("cannot broadcast from rank ", root, ": the ranks are 0 to ", size - 1);
  return static_cast<int>(root);
}

}  // namespace ddp::detail
