// A stack of its own for each CUDA thread.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <vector>

namespace emulator {

// ucontext starts a fiber. Switching uses the compiler's setjmp, which makes no system call.
class Fiber {
 public:
  // The caller's own stack.
  Fiber() = default;

  // `entry` must begin with arrive(), and never return.
  explicit Fiber(void (*entry)()) : entry_(entry), stack_(1 << 17) {
    bottom_ = stack_.data();
    size_ = stack_.size();
  }

  __attribute__((noinline, no_sanitize_address)) void switch_to(Fiber& next) {
    previous_ = this;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
    if (!__builtin_setjmp(registers_)) next.enter();
    arrive();
  }

  __attribute__((no_sanitize_address)) void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  __attribute__((noinline, no_sanitize_address)) void enter() {
    if (!entry_) __builtin_longjmp(registers_, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack_.data(), 0, stack_.size()};
    makecontext(&context, entry_, 0);
    entry_ = nullptr;
    setcontext(&context);
  }

  static inline Fiber* previous_;
  void (*entry_)() = nullptr;
  std::vector<char> stack_;
  void* registers_[5];
  void* fake_stack_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
};

}  // namespace emulator
