#pragma once

#include "ddp/detail/text.hpp"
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

}  // namespace ddp::detail
