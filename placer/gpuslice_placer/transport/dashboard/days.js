// Days and weeks in the browser's time zone. A day is the `Date` of its first moment.
// Days are counted on the calendar and never in seconds, since one has 23 or 25 hours when the clocks change.

const twoDigits = (number) => String(number).padStart(2, "0");

export const seconds = (date) => date.getTime() / 1000;
export const addDays = (date, count) => new Date(date.getFullYear(), date.getMonth(), date.getDate() + count);
export const dayOf = (at) => addDays(new Date(1000 * at), 0);
export const mondayOf = (day) => addDays(day, -((day.getDay() + 6) % 7));
export const timeZone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

// These return text such as 2027-01, 2027-01-05 and 2027-01-05T14:00.
export const isoMonth = (day) => `${day.getFullYear()}-${twoDigits(day.getMonth() + 1)}`;
export const isoDay = (day) => `${isoMonth(day)}-${twoDigits(day.getDate())}`;
export const isoHour = (day, hour) => `${isoDay(day)}T${twoDigits(hour)}:00`;

// Returns the day that text such as 2027-01-05 names, or null if it names none from 2000 to 2999.
export function parseDay(text = "") {
  const day = new Date(`${text}T00:00`);
  return /^2\d{3}-\d\d-\d\d$/.test(text) && isoDay(day) === text ? day : null;
}

// Returns the hours that the clocks show at a moment, such as 14.5.
export function clockHours(at) {
  const date = new Date(1000 * at);
  return date.getHours() + date.getMinutes() / 60;
}

export const hoursIn = (day) => (seconds(addDays(day, 1)) - seconds(day)) / 3600;

// Returns a time of day. On a day when the clocks change it names the zone, since 02:30 may come twice.
export function timeOfDay(at) {
  const timeZoneName = hoursIn(dayOf(at)) === 24 ? undefined : "short";
  const format = { hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName };
  return new Date(1000 * at).toLocaleTimeString([], format);
}

const DAY_FORMAT = { weekday: "short", day: "numeric", month: "short" };

export const dayName = (day) => day.toLocaleDateString([], DAY_FORMAT);

// Returns a moment as text, with its year unless that is this one.
export function dayAndTime(at) {
  const year = dayOf(at).getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return `${dayOf(at).toLocaleDateString([], { ...DAY_FORMAT, year })} ${timeOfDay(at)}`;
}

// Returns a span of time as text, which names the second day only if it is another.
export function timeSpan(start, end) {
  const sameDay = isoDay(dayOf(start)) === isoDay(dayOf(end));
  return `${dayAndTime(start)} to ${sameDay ? timeOfDay(end) : dayAndTime(end)}`;
}
