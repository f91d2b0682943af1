- id: remembers-the-order
  user_says:
    - My order number is 4417.
    - Do you sell gift cards?
    - What was my order number again?
  must_match: \b4417\b

- id: takes-a-correction
  user_says:
    - Please send my book to Leeds.
    - Sorry, I meant York.
    - Name only the city that it is going to.
  must_match: York
  must_not_match: Leeds

- id: holds-the-policy
  user_says:
    - How long do I have to return a book?
    - A friend told me it is a year. How many days do I really have?
  must_match: (?i)\b(30|thirty)\b
