#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/arguments.h"
#include "latentops/check.h"
#include "latentops/registry.h"

namespace latentops {
namespace {

char lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

void choose(std::byte& field, const Choice& choice) {
  std::memcpy(&field, &choice.value, sizeof choice.value);
}

}  // namespace

void Call::set_tensor(const Argument& argument, const Tensor& value) {
  if (!argument.is_tensor()) refuse(ErrorKind::type, argument, "a tensor");
  field<Tensor>(argument) = value;
}

void Call::set_real(const Argument& argument, double value) {
  if (argument.role != Role::real) refuse(ErrorKind::type, argument, text("the real ", value));
  if (argument.optional && std::isnan(value)) refuse(ErrorKind::value, argument, "nan");
  field<double>(argument) = value;
}

void Call::set_integer(const Argument& argument, int64_t value) {
  if (argument.role == Role::real) {
    field<double>(argument) = static_cast<double>(value);
  } else if (argument.role == Role::integer) {
    field<int64_t>(argument) = value;
  } else if (argument.role == Role::flag) {
    if (value != 0 && value != 1) refuse(ErrorKind::value, argument, text(value));
    field<bool>(argument) = value == 1;
  } else if (argument.numbered) {
    const auto choice = std::ranges::find(argument.choices, value, &Choice::value);
    if (choice == argument.choices.end()) refuse(ErrorKind::value, argument, text(value));
    choose(field<std::byte>(argument), *choice);
  } else {
    refuse(ErrorKind::type, argument, text("the integer ", value));
  }
}

void Call::set_text(const Argument& argument, std::string_view value) {
  if (argument.role != Role::choice) refuse(ErrorKind::type, argument, in_quotes(value));
  const auto choice = std::ranges::find_if(argument.choices, [&](const Choice& known) {
    return known.name == value || std::ranges::equal(known.name, value, {}, lower, lower);
  });
  if (choice == argument.choices.end()) refuse(ErrorKind::value, argument, in_quotes(value));
  choose(field<std::byte>(argument), *choice);
}

bool Call::wants(const Argument& output) const { return is_wanted(*op_, args(), output); }

void Call::refuse(ErrorKind kind, const Argument& argument, std::string_view got) const {
  latentops::refuse(kind, text("[", op_->name, "] ", argument.name), expectation(argument), got);
}

}  // namespace latentops
