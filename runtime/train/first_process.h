// Callbacks that only one of several processes runs.
#pragma once

#include <freshet/trainer.h>

#include "runtime/session/session_state.h"

namespace freshet::internal {

inline Callback in_first_process(Callback callback) {
  for (auto* hook : {&callback.on_begin, &callback.on_step, &callback.on_epoch, &callback.on_end}) {
    if (!*hook) continue;
    *hook = [own = *hook](Progress& progress) {
      if (SessionAccess::state(progress.session).is_first_process()) own(progress);
    };
  }
  return callback;
}

}  // namespace freshet::internal
